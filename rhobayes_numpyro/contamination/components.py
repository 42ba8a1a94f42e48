"""The outlier densities. Each is a distribution of the residual z, or a fixed one of y."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..numerics.arrays import Index, tree_take
from .constants import CONSTANTS
from .leverage import Covariates
from .observations import Observations
from .residuals import Residuals

# The first three have the same odds for every observation. One fault component follows the cluster
# for each covariate that has far values.
LOWER_TAIL, UPPER_TAIL, MARGINAL, CLUSTER = range(4)
FAULTS = slice(4, None)
CONSTANT_ODDS, VARYING_ODDS = slice(CLUSTER), slice(CLUSTER, None)
MAX_LOG_MASS = 600  # so that a mass times its odds is finite
MAX_STEP = 1.5  # of Newton's method on a log-odds
# The width in sds under which a Normal density is constant over an interval.
_MIN_INTERVAL_WIDTH = 1e-3


class Context(NamedTuple):
    """What stays fixed during the search."""

    observations: Observations
    covariates: Covariates

    @property
    def weights(self) -> np.ndarray:
        return self.observations.weights * self.observations.temperature

    def take_rows(self, rows: np.ndarray) -> "Context":
        """The context of the observations with these sorted indices."""
        *arrays, presence_log_odds, indices = self.covariates
        covariates = Covariates._make(
            [*(array[:, rows] for array in arrays), presence_log_odds, indices]
        )
        return Context(self.observations.take_rows(rows), covariates)

    def take_resamples(self, indices: np.ndarray) -> "Context":
        """If the weights have a row for each fit, the context of those with these indices."""
        weights = self.observations.weights
        observations = (
            self.observations._replace(weights=weights[indices])
            if weights.ndim > 1
            else self.observations
        )
        return self._replace(observations=observations)

    def get_region_u(self, column: np.ndarray) -> np.ndarray:
        """The covariate in each `column`, and zeros for a column of −1."""
        u = np.zeros((len(column), self.weights.shape[-1]))
        u[column >= 0] = self.covariates.bounded_u[column[column >= 0]]
        return u


def compute_log_occam_factor(deviation: np.ndarray, information: np.ndarray) -> np.ndarray:
    """A Normal prior's density times the posterior's width, both arguments in the prior's sds."""
    log_width = np.log1p(information.clip(0)) / -2
    return log_width - deviation**2 / 2


@np.errstate(over="ignore")
def compute_tail_cdf(z: np.ndarray) -> np.ndarray:
    """P(0 < Z ≤ z) under the upper tail density, and −P(z < Z ≤ 0) under the lower one.

    It vanishes as z¹⁶ in the bulk, and its complement falls as 1 / log z beyond `tail_start`.
    """
    power = z / CONSTANTS.tail_start
    for _ in range(4):  # ten times as fast as a general power
        power *= power
    log_ratio, has_overflow = np.log1p(power) / 16, np.isinf(power)
    log_ratio[has_overflow] = np.log(np.abs(z[has_overflow]) / CONSTANTS.tail_start)
    survival = 1 / (log_ratio + 1)
    return (1 - survival) * np.sign(z)


def compute_normal_density(u: np.ndarray) -> np.ndarray:
    return np.exp(np.fmin(u**2, 1400) / -2) / np.sqrt(2 * np.pi)


def standardize_intervals(
    residuals: Residuals, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each interval's ends in `sd`s from `mean`, and its probability under that Normal."""
    start, end = (((z - mean[:, None]) / sd[:, None]).clip(-1e100, 1e100) for z in residuals[:2])
    mass = compute_normal_density(start) * (end - start).clip(max=_MIN_INTERVAL_WIDTH)
    if (is_wide_interval := end - start > _MIN_INTERVAL_WIDTH).any():
        low, high = start[is_wide_interval], end[is_wide_interval]
        sign = np.where(low > 0, -1, 1)  # the smaller tail has no cancellation
        mass[is_wide_interval] = sign * (special.ndtr(sign * high) - special.ndtr(sign * low))
    return start, end, mass


def compute_masses(
    context: Context,
    residuals: Residuals,
    mean: np.ndarray,
    sd: np.ndarray,
    clustered: Index = slice(None),
) -> np.ndarray:
    """Each outlier density times exp(`residuals.log_width`), as (mixture, component, observation).

    The cluster is Normal in z, with this `mean` and `sd`. Only the `clustered` mixtures have one.
    """
    (low, high, log_width, _), fault_log_density = residuals, context.covariates.fault_log_density
    masses = np.zeros((len(low), FAULTS.start + len(fault_log_density), low.shape[1]))
    start, end = compute_tail_cdf(low), compute_tail_cdf(high)
    masses[:, LOWER_TAIL] = np.minimum(end, 0) - np.minimum(start, 0)
    masses[:, UPPER_TAIL] = np.maximum(end, 0) - np.maximum(start, 0)
    masses[:, MARGINAL] = np.exp(
        (context.observations.log_marginal + log_width).clip(max=MAX_LOG_MASS)
    )
    masses[:, FAULTS] = np.exp((fault_log_density + log_width[:, None]).clip(max=MAX_LOG_MASS))
    masses[clustered, CLUSTER] = standardize_intervals(
        *tree_take((residuals, mean, sd), clustered)
    )[2]
    for site in context.observations.sites:
        if not site.family and site.direction is None:  # its residuals are positive
            masses[:, CLUSTER, site.rows] /= special.ndtr(mean / sd)[:, None].clip(1e-3)
            masses[:, LOWER_TAIL, site.rows] = masses[:, UPPER_TAIL, site.rows]
    return masses
