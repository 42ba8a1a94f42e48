"""The submodels of the contamination model, and their initial parameters."""

from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from .components import CLUSTER, CONSTANT_ODDS, FAULTS, MARGINAL, Context
from .constants import CONSTANTS
from .expectation import compute_expectation, fit_cluster
from .mixture import Mixture
from .observations import compute_quantile
from .residuals import Residuals

NO_FAULT, ALL_FAULTS = -1, -2


class ClusterStart(StrEnum):
    """The cluster that a mixture starts with. It stays present unless the submodel has a fault."""

    SHIFT = auto()  # on the side that has most large residuals
    WIDE = auto()  # around zero
    NO_CLUSTER = auto()
    NO_COMPONENTS = auto()


class Submodel(NamedTuple):
    """How a mixture starts.

    region_covariate, side
        The covariate along which the cluster's odds rise (1) or fall (−1).
    fault
        The fault component that stays present; or `ALL_FAULTS`, which may each be removed.
    """

    cluster: ClusterStart = ClusterStart.SHIFT
    region_covariate: int = -1
    side: float = 0.0
    fault: int = NO_FAULT


def add_tails(context: Context, residuals: Residuals, mixture: Mixture) -> Mixture:
    """The mixture with each absent component of constant odds that some far residual calls for."""
    z, limit = residuals.get_nearest_z(), CONSTANTS.tail_start
    counts = np.stack([v @ context.weights for v in (z < -limit, z > limit, np.isinf(z))], 1)
    is_added = np.zeros_like(mixture.is_present)
    is_added[:, CONSTANT_ODDS] = (counts > 0) & ~mixture.is_present[:, CONSTANT_ODDS]
    log_odds = mixture.log_odds.copy()
    log_odds[is_added] = np.log(counts[is_added[:, CONSTANT_ODDS]] / context.weights.sum())
    return mixture._replace(log_odds=log_odds, is_present=mixture.is_present | is_added)


@np.errstate(all="ignore")
def initialize_mixture(
    context: Context, residuals: Residuals, submodels: list[Submodel]
) -> Mixture:
    """Each submodel's parameters, from the residuals beyond the cutoff."""
    cluster, column, side, fault = map(np.array, zip(*submodels, strict=True))
    z, slope, total = residuals.get_nearest_z(), 2 * side, context.weights.sum()
    odds_multiplier = np.exp(slope[:, None] * context.get_region_u(column))
    lower, upper = (
        context.weights * (v > CONSTANTS.inlier_cutoff) * np.isfinite(z) for v in (-z, z)
    )
    is_upper = ((upper - lower) * odds_multiplier).sum(1, keepdims=True) >= 0
    members = np.where(is_upper, upper, lower)
    mean = compute_quantile(z, members * odds_multiplier, 0.5)
    sd = 1.5 * compute_quantile(np.abs(z - mean), members * odds_multiplier, 0.5)[:, 0]
    is_wide, has_members = cluster == ClusterStart.WIDE, members.any(1)
    mean = np.where(has_members, mean[:, 0], CONSTANTS.tail_start) * ~is_wide
    typical = compute_quantile(np.abs(z), lower + upper, 0.5)[:, 0]
    typical = np.nan_to_num(typical, posinf=0).clip(CONSTANTS.tail_start)
    sd = np.where(is_wide, typical, np.where(has_members, sd.clip(1), 1))

    faults = np.arange(len(context.covariates.leverage))
    is_present = np.ones((len(z), FAULTS.start + len(faults)), bool)
    is_removable, counts = is_present.copy(), np.ones(is_present.shape)
    counts[:, :MARGINAL] += (
        np.c_[lower.sum(1), upper.sum(1)]
        / np.where(cluster == ClusterStart.NO_CLUSTER, 1, 5)[:, None]
    )
    counts[:, MARGINAL] += ~np.isfinite(z) @ context.weights
    counts[:, CLUSTER] = (
        (1 + members.sum(1) * (1 + is_wide)) * total / (odds_multiplier @ context.weights)
    )
    log_odds = np.log(counts / total)
    leverage = context.covariates.leverage
    median_far_leverage = compute_quantile(
        leverage, context.weights * (leverage > CONSTANTS.tail_start), 0.5
    )[:, 0]
    # The leverage at which the odds are 1, over `tail_start`.
    unit_odds_leverage = (median_far_leverage / 4 / CONSTANTS.tail_start).clip(1, 2)
    log_odds[:, FAULTS] = -CONSTANTS.fault_power * np.log(unit_odds_leverage)
    is_removable[:, CLUSTER] = fault != NO_FAULT
    is_removable[:, FAULTS] = faults != fault[:, None]
    is_present[:, MARGINAL], is_present[:, CLUSTER] = (
        counts[:, MARGINAL] > 1,
        cluster != ClusterStart.NO_CLUSTER,
    )
    is_present[:, FAULTS] = ~is_removable[:, FAULTS] | (fault == ALL_FAULTS)[:, None]
    is_present[cluster == ClusterStart.NO_COMPONENTS] = False
    mixture = Mixture(log_odds, is_present, is_removable, mean, sd, slope, column)
    # The M-step imposes the cluster's constraints.
    return fit_cluster(context, residuals, compute_expectation(context, residuals, mixture, False))
