"""The papers' rates as measurements, for N(μ, 1) with true μ = 0.

python -m benchmarks.theory

A radius is that of the Hellinger ball about N(0, 1) which holds 95% of the posterior, averaged over
data sets. Posteriors are exact: a finite model on a fine grid, enumerated.
"""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import optimize

import rhobayes_numpyro as rb

NO_BACKGROUND = rb.Rho(background=None)
SETS = 12


def model(grid, y):
    index = numpyro.sample("index", dist.Categorical(logits=jnp.zeros(len(grid))))
    numpyro.sample("y", dist.Normal(grid[index]), obs=y)


def compute_radius(grid, weights):
    h = rb.hellinger(dist.Normal(grid), dist.Normal())
    order = np.argsort(h)
    return h[order][np.searchsorted(np.cumsum(weights[order]), 0.95)]


def measure_radii(grid, make):
    """The two radii, and the Hellinger distance between the two posteriors."""
    results = []
    for seed in range(SETS):
        data = grid, make(np.random.default_rng(seed))
        ours, bayes = (
            rb.exact(model, data, rho).probability.to_numpy() for rho in (NO_BACKGROUND, False)
        )
        between = np.sqrt(np.sum((np.sqrt(ours) - np.sqrt(bayes)) ** 2) / 2)
        results.append([compute_radius(grid, ours), compute_radius(grid, bayes), between])
    return np.mean(results, 0)


def make_drifting_means(n, share):
    """Evenly spaced means from 0, whose Normals have a mean h² of `share` from N(0, 1)."""
    unit = np.linspace(0, 1, n)
    return unit * optimize.brentq(
        lambda top: np.exp(-((top * unit) ** 2) / 8).mean() - 1 + share, 0, 99
    )


def main():
    warnings.simplefilter("ignore", rb.RhoWarning)
    print(
        "| n | √n × ρ radius | √n × Bayes radius | h(ρ, Bayes) | √n × Bayes radius, finite example |\n"
        + "|---" * 5
        + "|"
    )
    for n in (25, 100, 400, 1600):
        ours, bayes, between = measure_radii(
            np.linspace(-8, 8, 241) / np.sqrt(n), lambda rng, n=n: rng.normal(size=n)
        )
        net = np.sqrt(8 / n) * np.arange(-20, 21)  # Birgé's section 2: points about 1/√n apart in h
        finite = measure_radii(net, lambda rng, n=n: rng.normal(size=n))[1]
        print(
            f"| {n} | {np.sqrt(n) * ours:.2f} | {np.sqrt(n) * bayes:.2f} | "
            f"{between:.4f} | {np.sqrt(n) * finite:.2f} |",
            flush=True,
        )
    print(
        "\n| ε | ρ radius / √ε, outliers at 100 | Bayes radius | ρ radius / √ε, drifting means |\n"
        + "|---" * 4
        + "|"
    )
    n, grid = 800, np.sinh(np.linspace(-2.2, 5.5, 241)) / 8
    for share in (0.005, 0.02, 0.05, 0.1, 0.2, 0.4):
        ours, bayes, _ = measure_radii(
            grid, lambda rng, share=share: rng.normal(size=n) + 100 * (np.arange(n) < share * n)
        )
        drift = make_drifting_means(n, share)
        drifting = measure_radii(grid, lambda rng, drift=drift: rng.normal(drift))[0]
        print(
            f"| {share} | {ours / np.sqrt(share):.2f} | {bayes:.2f} | {drifting / np.sqrt(share):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
