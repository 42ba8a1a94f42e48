"""The E-step of the contamination model at fixed θ, and its objective."""

from typing import NamedTuple

import numpy as np

from ..numerics.arrays import tree_set, tree_take
from .cluster import (
    fit_shape,
)
from .components import (
    CLUSTER,
    CONSTANT_ODDS,
    MAX_LOG_MASS,
    VARYING_ODDS,
    Context,
    compute_masses,
)
from .constants import CONSTANTS
from .mixture import (
    Mixture,
    compute_prior_odds,
    compute_removal_gains,
    remove_components,
    step_odds,
)
from .residuals import Residuals

_TINY = 1e-300


class Expectation(NamedTuple):
    """The E-step of each mixture.

    objective
        The log-likelihood, plus the log of the Occam factors of the mixture's parameters.
    log_density
        Each observation's term of that log-likelihood.
    inlier_probability, cluster_probability
        Each observation's probability of following the model, and of being in the cluster.
    z_squared
        Each observation's z², up to `tail_start`²: about what it tells of a location.
    log_floor
        log δ: the outlier densities times their prior odds.
    next_mixture
        The M-step for the odds; `fit_cluster` completes it.
    removal_gain
        About what the objective gains once the components that lower it are removed.
    """

    objective: np.ndarray
    log_density: np.ndarray
    inlier_probability: np.ndarray
    cluster_probability: np.ndarray
    z_squared: np.ndarray
    log_floor: np.ndarray
    next_mixture: Mixture
    removal_gain: np.ndarray


def _compute_direction_log_occam_factor(
    context: Context, residuals: Residuals, inlier: np.ndarray
) -> np.ndarray:
    """The `direction` of a site's events is uniform on the sphere, and its outliers determine it."""
    total = np.zeros(len(inlier))
    for site in context.observations.sites:
        if site.direction is not None:
            size, squares = len(site.direction), residuals.low[:, site.rows].clip(-1e3, 1e3) ** 2
            information = np.vecdot(((1 - inlier) * context.weights)[:, site.rows], squares)
            total -= (size - 1) / 2 * np.log1p(np.e * information / size)
    return total


@np.errstate(all="ignore")
def compute_expectation(
    context: Context, residuals: Residuals, mixture: Mixture, may_remove: bool = True
) -> Expectation:
    """If `may_remove`, the M-step removes components whose absence raises the evidence."""
    weights, is_present = np.broadcast_to(context.weights, residuals.l.shape), mixture.is_present
    mixture, odds = compute_prior_odds(context, mixture, weights)
    posterior = compute_masses(context, residuals, mixture.mean, mixture.sd, is_present[:, CLUSTER])
    posterior[:, CONSTANT_ODDS] *= odds.by_component[:, CONSTANT_ODDS, None]
    posterior[:, VARYING_ODDS] *= odds.by_row
    floor = posterior.sum(1) + _TINY
    inlier = np.exp((residuals.l + residuals.log_width).clip(-700, MAX_LOG_MASS))
    total = floor + inlier
    log_density = np.log(total * odds.inlier_probability) - residuals.log_width
    posterior /= total[:, None]
    inlier /= total

    step = step_odds(context, mixture, odds, posterior, weights)
    objective = np.vecdot(log_density, weights) + (step.log_occam_factors * is_present).sum(1)
    objective += _compute_direction_log_occam_factor(context, residuals, inlier)
    gains = np.zeros(is_present.shape)
    if may_remove:
        gains = compute_removal_gains(context, step, odds, posterior, inlier, weights)
    return Expectation(
        objective=np.fmax(objective, -np.inf),
        log_density=log_density,
        inlier_probability=inlier,
        cluster_probability=posterior[:, CLUSTER],
        z_squared=residuals.get_nearest_z().clip(-CONSTANTS.tail_start, CONSTANTS.tail_start) ** 2,
        log_floor=np.log(floor) - residuals.log_width,
        next_mixture=remove_components(step, gains),
        removal_gain=gains.clip(0).sum(1),
    )


def fit_cluster(context: Context, residuals: Residuals, expectation: Expectation) -> Mixture:
    """The updated mixture, with its cluster's shape fitted to `residuals`."""
    mixture, weights = expectation.next_mixture, expectation.cluster_probability * context.weights
    shape, has_cluster = (mixture.mean, mixture.sd), mixture.is_present[:, CLUSTER]
    mean, sd = tree_set(
        shape, has_cluster, fit_shape(*tree_take((residuals, weights, *shape), has_cluster))
    )
    return mixture._replace(mean=mean, sd=sd)
