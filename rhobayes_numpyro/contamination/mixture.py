"""The parameters of the contamination model: their priors, their odds and their M-step."""

from typing import NamedTuple

import numpy as np

from .cluster import ClusterCounts, compute_shape_log_occam_factor, find_region, step_region
from .components import (
    CLUSTER,
    CONSTANT_ODDS,
    FAULTS,
    MARGINAL,
    MAX_STEP,
    VARYING_ODDS,
    Context,
    compute_log_occam_factor,
)
from .constants import CONSTANTS


class Mixture(NamedTuple):
    """The parameters of several contamination models, which are on the leading axis.

    `log_odds`, `is_present` and `is_removable` have a column for each component. The cluster has
    this `mean` and `sd` in z. Its log-odds have this `slope` along covariate `region_covariate`; −1 is none.
    """

    log_odds: np.ndarray
    is_present: np.ndarray
    is_removable: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    slope: np.ndarray
    region_covariate: np.ndarray

    @property
    def is_wide(self) -> np.ndarray:
        """Whether the cluster is wide noise, whose mean stays at zero."""
        return self.is_present[:, CLUSTER] & (self.mean == 0)


def _get_priors(context: Context) -> np.ndarray:
    """By component: the mean and the sd of its log-odds, and the prior log-odds of its presence.

    On binary outcomes a component mimics a flatter link, and a vague prior then rewards steep
    coefficients by its volume alone. The odds of presence offset that bias.
    """
    count = context.observations.binary_share * (len(context.covariates.bounded_u) + 1)
    presence = CONSTANTS.presence_log_odds + CONSTANTS.binary_log_odds * count
    faults = [
        (*CONSTANTS.fault_log_odds_prior, odds) for odds in context.covariates.presence_log_odds
    ]
    return np.array([(*CONSTANTS.log_odds_prior, presence)] * FAULTS.start + faults).T


def _limit_odds(mixture: Mixture, odds_multiplier: np.ndarray, weights: np.ndarray) -> Mixture:
    """The mixture whose prior share of outliers, faults aside, is at most `max_prior_share`."""
    odds = np.exp(mixture.log_odds) * mixture.is_present
    total = odds[:, CONSTANT_ODDS].sum(1, keepdims=True) + odds[:, CLUSTER, None] * odds_multiplier
    log_odds, limit = mixture.log_odds.copy(), CONSTANTS.max_prior_share * weights.sum(1)
    for _ in range(4):  # Newton's method on a common shift of the log-odds
        share = total / (1 + total)
        if not np.any((excess := np.vecdot(share, weights) - limit) > 1e-3):
            break
        shift = (excess / np.vecdot(share * (1 - share), weights)).clip(0, MAX_STEP)[:, None]
        total *= np.exp(-shift)
        log_odds[:, : FAULTS.start] -= shift
    return mixture._replace(log_odds=log_odds)


class PriorOdds(NamedTuple):
    """The prior odds of each mixture's components against the model.

    by_component
        The odds, apart from any factor that varies by row. An absent component has `if_absent`.
    by_row
        The odds of the cluster and of the faults, as (mixture, component, observation).
    inlier_probability
        Each observation's prior probability of following the model.
    region_u, region_multiplier
        The covariate of the cluster's region, and the factor that it puts on the cluster's odds.
    """

    by_component: np.ndarray
    if_absent: np.ndarray
    by_row: np.ndarray
    inlier_probability: np.ndarray
    region_u: np.ndarray
    region_multiplier: np.ndarray


class OddsStep(NamedTuple):
    """By component: the log of its Occam factor and its posterior row count; and the next parameters."""

    log_occam_factors: np.ndarray
    counts: np.ndarray
    mixture: Mixture


def compute_prior_odds(
    context: Context, mixture: Mixture, weights: np.ndarray
) -> tuple[Mixture, PriorOdds]:
    """The mixture within the limit on its share of outliers, and its odds."""
    is_tail = np.arange(mixture.log_odds.shape[1]) < MARGINAL
    if_absent = CONSTANTS.absent_expected_count / context.weights.sum(-1).mean() * is_tail
    u = context.get_region_u(mixture.region_covariate)
    multiplier = np.exp(mixture.slope[:, None] * u)
    mixture = _limit_odds(mixture, multiplier, weights)
    odds = np.where(mixture.is_present, np.exp(mixture.log_odds), if_absent)
    by_row = np.repeat(odds[:, VARYING_ODDS, None], weights.shape[1], -1)
    by_row[:, 0] *= multiplier
    by_row[:, 1:] *= (context.covariates.leverage / CONSTANTS.tail_start) ** CONSTANTS.fault_power
    inlier = 1 / (1 + odds[:, CONSTANT_ODDS].sum(1)[:, None] + by_row.sum(1))
    return mixture, PriorOdds(odds, if_absent, by_row, inlier, u, multiplier)


def step_odds(
    context: Context, mixture: Mixture, odds: PriorOdds, posterior: np.ndarray, weights: np.ndarray
) -> OddsStep:
    """Newton's step on the log-odds and on the cluster's region, given the `posterior` probabilities."""
    prior_mean, prior_sd, presence_log_odds = _get_priors(context)
    row_priors = odds.by_row * odds.inlier_probability[:, None]
    # The prior probabilities' first two moments give Newton's step, and Louis's information.
    expected, squared = (
        np.c_[
            odds.by_component[:, CONSTANT_ODDS] ** k
            * np.vecdot(odds.inlier_probability**k, weights)[:, None],
            np.matvec(row_priors**k, weights),
        ]
        for k in (1, 2)
    )
    counts, deviation = np.matvec(posterior, weights), (mixture.log_odds - prior_mean) / prior_sd
    # The cluster's prior is on its mean odds.
    mean_multiplier = np.vecdot(odds.region_multiplier, weights) / context.weights.sum(-1)
    deviation[:, CLUSTER] += np.log(mean_multiplier) / prior_sd[CLUSTER]
    information = expected - squared - counts + np.matvec(posterior**2, weights)
    log_occam = presence_log_odds + compute_log_occam_factor(deviation, information * prior_sd**2)
    log_occam[:, CLUSTER] += compute_shape_log_occam_factor(
        mixture.mean, mixture.sd, counts[:, CLUSTER]
    )
    curvature = expected - squared
    # A fault's density may be close to the model's, where a plain EM step would barely move.
    curvature[:, FAULTS] = np.maximum(information, curvature / 10)[:, FAULTS]
    step = (counts - expected - deviation / prior_sd) / (curvature + prior_sd**-2)
    step = step.clip(-MAX_STEP, MAX_STEP)

    cluster_prior, all_u = row_priors[:, 0], context.covariates.bounded_u
    cluster_counts = ClusterCounts(
        excess=(posterior[:, CLUSTER] - cluster_prior) * weights,
        variance=cluster_prior * (1 - cluster_prior) * weights,
    )
    slope, covariate = mixture.slope, mixture.region_covariate
    if (has_region := covariate >= 0).any():
        region_log_occam, slope_step, odds_step = step_region(
            cluster_counts,
            odds.region_u,
            odds.region_multiplier * weights,
            slope,
            deviation[:, CLUSTER],
        )
        log_prior = CONSTANTS.region_log_odds - np.log(len(all_u))
        log_occam[:, CLUSTER] += has_region * (region_log_occam + log_prior)
        slope, step[:, CLUSTER] = slope + slope_step, step[:, CLUSTER] + odds_step
    if len(all_u) and (mixture.is_present[:, CLUSTER] & ~has_region).any():
        new_covariate, new_slope = find_region(cluster_counts, all_u)
        covariate = np.where(has_region, covariate, new_covariate)
        slope = np.where(has_region, slope, new_slope)
    stepped = mixture._replace(
        log_odds=mixture.log_odds + step, slope=slope, region_covariate=covariate
    )
    return OddsStep(log_occam, counts, stepped)


def compute_removal_gains(
    context: Context,
    step: OddsStep,
    odds: PriorOdds,
    posterior: np.ndarray,
    inlier: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """What the objective gains without each removable component, when the others stay as they are."""
    gains = np.zeros(odds.by_component.shape)
    for i, k in np.argwhere(step.mixture.is_present & step.mixture.is_removable):
        removed = 1 - odds.if_absent[k] / odds.by_component[i, k]
        row_odds = odds.by_component[i, k] if k < CLUSTER else odds.by_row[i, k - CLUSTER]
        prior = row_odds * odds.inlier_probability[i]
        ratio = (1 - removed * posterior[i, k]).clip(1e-16) / (1 - removed * prior).clip(1e-16)
        gains[i, k] = np.log(ratio) @ weights[i] - step.log_occam_factors[i, k]
        if k > CLUSTER:  # the fault's rows would return, and narrow their coefficient's posterior
            precision = weights[i] * context.covariates.leverage[k - FAULTS.start] ** 2
            gains[i, k] -= np.log1p(posterior[i, k] @ precision / (inlier[i] @ precision)) / 2
    return gains


def remove_components(step: OddsStep, gains: np.ndarray) -> Mixture:
    """Components that share rows go one at a time, and those without a row go at once."""
    is_removed = (gains > 0) & ((gains == gains.max(1)[:, None]) | (step.counts < 1))
    is_present = step.mixture.is_present & ~is_removed
    covariate = np.where(is_present[:, CLUSTER], step.mixture.region_covariate, -1)
    return step.mixture._replace(is_present=is_present, region_covariate=covariate)
