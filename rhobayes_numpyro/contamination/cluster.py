"""The cluster's shape and region: their Occam factors and their M-steps."""

from typing import NamedTuple

import numpy as np

from .components import (
    MAX_STEP,
    compute_log_occam_factor,
    compute_normal_density,
    standardize_intervals,
)
from .constants import CONSTANTS
from .residuals import Residuals

_MIN_REGION_GAIN = 8.0  # in log-likelihood, which is well above a region's Occam factor


def compute_shape_log_occam_factor(
    mean: np.ndarray, sd: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """The root mean square of z has a Pareto prior of index 1. The mean is zero or has either sign."""
    size, (spread_mean, spread_sd) = np.hypot(mean, sd), CONSTANTS.log_spread_prior
    width = np.sqrt(2 * np.pi / count.clip(1)) * sd
    density = CONSTANTS.cluster_min_rms / 2 / size**2
    location = np.log(width * density).clip(max=0)
    deviation = (np.log(sd / size) - spread_mean) / spread_sd
    shifted = location + compute_log_occam_factor(deviation, 2 * count * spread_sd**2)
    return np.where(mean == 0, location + CONSTANTS.wide_log_odds, shifted)


def _compute_moments(
    residuals: Residuals, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """The mean and the variance of each z within its interval, if it is in the cluster."""
    nearest = residuals.get_nearest_z(mean[:, None]).clip(-1e100, 1e100)
    if not np.any(is_wide_interval := residuals.high - residuals.low > 0.05 * sd[:, None]):
        return nearest, 0.0
    start, end, mass = standardize_intervals(residuals, mean, sd)
    lower, upper = compute_normal_density(start) / mass, compute_normal_density(end) / mass
    shift, is_wide_interval = lower - upper, is_wide_interval & (mass > 1e-100)
    variance = 1 + start.clip(-40) * lower - end.clip(max=40) * upper - shift**2
    return (
        np.where(is_wide_interval, mean[:, None] + sd[:, None] * shift, nearest),
        np.where(is_wide_interval, sd[:, None] ** 2 * variance, 0),
    )


@np.errstate(all="ignore")
def fit_shape(
    residuals: Residuals, weights: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The next `mean` and `sd`, by the moments of the weighted residuals."""
    (z, own_variance), count = _compute_moments(residuals, mean, sd), weights.sum(1)
    is_shifted = mean != 0
    mean = (np.vecdot(weights, z) + 1e-9 * mean) / (count + 1e-9) * is_shifted
    squares = (z - mean[:, None]) ** 2 + own_variance
    variance = np.vecdot(weights, squares) / (count + 1e-9) + 1e-9
    # The mode of log sd: its estimate and its prior mean, weighted by their precisions.
    (spread_mean, spread_sd), precision = CONSTANTS.log_spread_prior, 2 * (count - 1).clip(0)
    prior = spread_mean + np.log(mean**2 + variance) / 2
    min_sd, max_sd = np.outer(CONSTANTS.cluster_spread_bounds, np.abs(mean))
    log_sd = np.log(variance.clip(min_sd**2)) / 2
    sd = np.exp(log_sd + (prior - log_sd) * is_shifted / (1 + precision * spread_sd**2))
    sd = np.where(is_shifted, sd.clip(max=max_sd), sd)
    stretch = (CONSTANTS.cluster_min_rms / np.hypot(mean, sd)).clip(1)
    return mean * stretch, sd * stretch


class ClusterCounts(NamedTuple):
    """By row: the cluster's posterior count less its prior one, and the latter's variance."""

    excess: np.ndarray
    variance: np.ndarray


def step_region(
    counts: ClusterCounts,
    u: np.ndarray,
    odds_multiplier: np.ndarray,
    slope: np.ndarray,
    deviation: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slope's log Occam factor, its Newton step, and the step that this adds to the log-odds.

    `odds_multiplier` is each row's weight times the factor on its odds. `deviation` is that of the log of the
    mean odds from its prior, in sds.
    """
    (excess, variance), slope_sd = counts, CONSTANTS.region_slope_sd
    center = (variance * u).sum(1) / (variance.sum(1) + 1e-9)
    u = u - center[:, None]  # which makes the slope independent of the odds
    information = (variance * u**2).sum(1) * slope_sd**2
    # The derivative of `deviation` in `slope`.
    drift = (odds_multiplier * u).sum(1) / odds_multiplier.sum(1) / CONSTANTS.log_odds_prior[1]
    gradient = (excess * u).sum(1) - slope / slope_sd**2 - deviation * drift
    precision = (information + 1) / slope_sd**2 + drift**2
    step = (gradient / precision).clip(-MAX_STEP, MAX_STEP)
    return compute_log_occam_factor(slope / slope_sd, information), step, -step * center


def find_region(counts: ClusterCounts, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By the score test, the covariate that clearly predicts the cluster or −1, and a first slope."""
    excess, variance = counts
    total = variance.sum(1, keepdims=True)
    center = variance @ u.T / total
    gradient = excess @ u.T - center * excess.sum(1, keepdims=True)
    information = variance @ u.T**2 - center**2 * total
    gains = np.nan_to_num(gradient**2 / information / 2) * (total > 1)
    best = np.arange(len(gains)), gains.argmax(1)
    is_clear = gains[best] > _MIN_REGION_GAIN
    slope = (gradient / information)[best].clip(-0.5, 0.5)
    return np.where(is_clear, best[1], -1), np.where(is_clear, slope, 0)
