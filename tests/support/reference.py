"""Slow NumPy versions of the paper's definitions."""

import math

import numpy as np
from scipy import optimize, special


def compute_psi_term(own, competitor):
    """ψ(√(t'/t)) from log-densities, with 0/0 = ∞/∞ = 1."""
    if own == competitor:
        return 0.0
    if math.isinf(own) or math.isinf(competitor):
        return 1.0 if competitor > own else -1.0
    return math.tanh((competitor - own) / 4)


def compute_contrast(own, competitor, floor=-np.inf, weights=1.0):
    terms = map(compute_psi_term, np.logaddexp(own, floor), np.logaddexp(competitor, floor))
    return float(np.sum(weights * np.array(list(terms))))


def compute_suprema(rows, competitors=None):
    """Ψ(X, t) for each row of log-densities, over all rows of `competitors`."""
    rows, competitors = (
        np.clip(v, -1e300, 1e300) for v in (rows, rows if competitors is None else competitors)
    )
    return np.array([np.tanh((competitors - row) / 4).sum(1).max() for row in rows])


def compute_moments(grid, log_density):
    weights = special.softmax(log_density)
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def make_midpoint_quantiles(m):
    return (np.arange(m) + 0.5) / m


def search_supremum(A, y, point, rng):
    """Ψ at (coefficients, log σ), by 60 BFGS runs in double precision that share no code with ours."""

    def compute_densities(theta):
        z = (y - A @ theta[:-1]) * np.exp(-theta[-1])
        return -(z**2) / 2 - theta[-1], z

    own = compute_densities(point)[0]

    def compute_loss(theta):
        l, z = compute_densities(theta)
        terms = np.tanh((l - own) / 4)
        w = (1 - terms**2) / 4
        return -terms.sum(), -np.r_[A.T @ (w * z) * np.exp(-theta[-1]), w @ (z**2 - 1)]

    starts = []
    for _ in range(20):
        rows = rng.choice(len(y), 2 * len(point), replace=False)
        subset = np.r_[np.linalg.lstsq(A[rows], y[rows])[0], rng.uniform(-0.5, 3)]
        starts += [
            subset,
            *(point + 10 ** rng.uniform(-2.5, 0) * rng.normal(size=len(point)) for _ in range(2)),
        ]
    with np.errstate(all="ignore"):
        return -np.nanmin(
            [optimize.minimize(compute_loss, start, jac=True).fun for start in starts]
        )
