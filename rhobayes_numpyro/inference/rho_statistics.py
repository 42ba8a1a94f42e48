"""Statistics of the draws of one ρ-posterior: its far mass and its outlier probabilities."""

import numpy as np
from scipy import special

from ..contrast import clip_log_density
from ..numerics.arrays import as_default_float
from ..supremum.prepared import PreparedTarget
from ..target import compute_terms


def estimate_far_mass(
    prepared: PreparedTarget, thetas: np.ndarray, log_density: np.ndarray
) -> float:
    """The posterior mass where Ψ is over half of its maximum, and nearly flat.

    The prior's draws integrate that region. The rest is integrated as a Normal with the draws'
    covariance and their mean log-density.
    """
    model_data, beta = prepared.model_data, float(prepared.target.beta)
    inlier_count = model_data.weights @ special.expit(-prepared.pilot.outlier_log_odds)
    if beta * inlier_count / 2 > 700 + 20 * model_data.d:  # exp(−βΨ) underflows against any volume
        return 0.0
    count = 256 if inlier_count < 50 else 16
    draws = zip(model_data.prior_draws[:count], model_data.prior_log_density, strict=False)
    far = [-np.inf]
    for theta, draw_log_density in draws:
        psi, log_prior, _ = compute_terms(prepared.target, theta)
        if psi > inlier_count / 2 and np.isfinite(log_prior):
            far.append(prepared.target.combine_terms(np.float64(psi), log_prior) - draw_log_density)
    log_far = special.logsumexp(far) - np.log(count)
    stride = max(len(thetas) // count, 1)
    thetas, log_density = thetas[::stride], log_density[::stride]
    near = (
        np.array([compute_terms(prepared.target, theta)[0] for theta in thetas]) <= inlier_count / 2
    )
    if near.sum() < min(8, len(near)):
        return 1.0
    volume = (
        prepared.approximation.fit_draws(prepared.approximation.to_z(thetas[near])).log_volume
        if near.sum() > 1
        else prepared.approximation.log_volume
    )
    log_near = log_density[near].mean() + volume + model_data.d / 2 * np.log(2 * np.pi * np.e)
    return float(special.expit(log_far - log_near))


def compute_outlier_probabilities(
    prepared: PreparedTarget, thetas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The floor, and the mean of δ / (t + δ) over up to 200 draws: fewer if they all agree.

    A fit without a background is judged by the floor that it would have had.
    """
    log_floor = (
        as_default_float(prepared.pilot.log_floor)
        if prepared.rho and prepared.rho.background is None
        else prepared.candidates.contrast.log_floor
    )
    chosen = thetas[:: max(len(thetas) // int(np.clip(2**19 // len(log_floor), 24, 200)), 1)]
    total, low, high = np.zeros(len(log_floor)), np.float32(1), np.float32(0)
    for count, theta in enumerate(np.random.default_rng(0).permutation(chosen), 1):
        share = special.expit(
            log_floor - clip_log_density(np.asarray(compute_terms(prepared.target, theta)[2]), np)
        )
        total, low, high = total + share, np.minimum(low, share), np.maximum(high, share)
        if count >= 6 and np.max(high - low) < 0.05:
            break
    return log_floor, total / count
