"""From the converged fits to distinct solutions, each with its evidence."""

import numpy as np
from scipy import special

from ..contrast import is_finite_density
from ..model.reader import ModelData
from ..numerics.arrays import tree_take
from ..numerics.gaussian import GaussianApproximation
from ..optimization.modes import MAX_NEWTON_DIMENSION, WeightedFit, find_mode
from ..optimization.objective import Objective
from .components import Context
from .constants import CONSTANTS
from .em import (
    MAX_EVIDENCE_DEFICIT,
    MixtureFits,
    compute_distances,
    compute_evidence_deficits,
    has_enough_inliers,
)
from .result import Pilot, PilotKind, freeze_floor

_MAX_MERGE_DISTANCE = 1.5  # the squared Mahalanobis distance within which fits share one floor
_MIN_VARIANCE_SHARE = 0.1  # fits also merge if one adds less than this share to a variance
_CERTAIN_INLIER_LOG_ODDS = -12.0  # the log-odds of its being an outlier


def _measure_curvature(model_data: ModelData, context: Context, pilot: Pilot) -> tuple[Pilot, bool]:
    """The solution at its inliers' mode, with a precise Hessian, and whether it is a proper mode."""
    inlier = np.where(is_finite_density(pilot.l), special.expit(-pilot.outlier_log_odds), 0)
    objective = Objective.for_posterior(model_data, context.observations.weights * inlier, pilot.l)
    # The cluster's rows bear on θ in the search, but not under the frozen floor.
    center = objective.maximize(pilot.approximation).theta
    pilot = pilot._replace(l=objective.compute_pointwise(center))
    approximation, is_proper = objective.fit_laplace(
        pilot.approximation.move_to(center), 6 if model_data.d <= MAX_NEWTON_DIMENSION else 2
    )
    log_evidence = pilot.log_evidence + approximation.log_volume - pilot.approximation.log_volume
    return pilot._replace(approximation=approximation, log_evidence=log_evidence), is_proper


def _restore_tied_weights(model_data: ModelData, pilot: Pilot) -> Pilot:
    """The solution's fit when a tied value counts in full.

    Its inliers become certain, or the fit could collapse onto that value and leave them to the floor.
    """
    is_inlier = is_finite_density(pilot.l) & (pilot.outlier_log_odds < 0)
    start = WeightedFit(pilot.approximation, model_data.weights * is_inlier, pilot.l, 0.0)
    fit = find_mode(model_data, start, start.weights, is_precise=True)
    log_floor = np.where(
        is_inlier,
        fit.l + pilot.outlier_log_odds.clip(max=_CERTAIN_INLIER_LOG_ODDS),
        pilot.log_floor,
    )
    return pilot._replace(
        approximation=fit.make_objective(model_data).fit_laplace(fit.approximation)[0],
        l=fit.l,
        log_floor=log_floor,
    )


def _merge_fits(context: Context, group: MixtureFits) -> Pilot:
    """One solution at the first fit, whose floor gives the averaged outlier probabilities."""
    temperature, (evaluation, factor, _) = context.observations.temperature, group.state
    log_floor = group.expectation.log_floor
    l = np.fmax(evaluation.l, -np.inf)
    log_total = np.logaddexp(l / temperature, log_floor)
    log_weights = group.objective[:, None] - log_total
    log_weights -= special.logsumexp(log_weights, 0)
    merged = special.logsumexp(log_weights + log_floor, 0)
    log_odds, floor = freeze_floor(evaluation.l[0], merged, temperature)
    approximation = GaussianApproximation(evaluation.theta[0], factor[0])
    evidence = group.log_evidence[0] + special.logsumexp(group.objective - group.objective[0])
    return Pilot(PilotKind.MODE, approximation, evaluation.l[0], log_odds, floor, float(evidence))


def select_fits(context: Context, fits: MixtureFits) -> MixtureFits:
    """Those whose evidence is not negligible, the most probable first."""
    is_valid = has_enough_inliers(context, fits.expectation.inlier_probability)
    fits = tree_take(fits, is_valid | ~is_valid.any())
    fits = tree_take(fits, np.argsort(-fits.log_evidence))
    return tree_take(fits, compute_evidence_deficits(context, fits) <= MAX_EVIDENCE_DEFICIT)


def merge_into_solutions(model_data: ModelData, context: Context, fits: MixtureFits) -> list[Pilot]:
    """The solutions that have at least `min_probability`, the most probable first.

    `fits` come from `select_fits`.
    """
    fits = tree_take(fits, np.argsort(-fits.log_evidence))
    deficits = fits.log_evidence[0] - fits.log_evidence
    fits = tree_take(fits, deficits <= MAX_EVIDENCE_DEFICIT)
    distances = compute_distances(
        context, fits.state.evaluation.l, fits.expectation.inlier_probability
    )
    # The log-precision of each coefficient with a fault component. Fits with equal l may differ in it.
    weights = fits.expectation.inlier_probability * context.weights
    log_precision = np.log(weights @ context.covariates.leverage.T**2 + 1)
    shares = special.softmax(fits.log_evidence)
    is_unassigned, pilots = np.ones(len(distances), bool), []
    while is_unassigned.any():
        best_index, inlier = is_unassigned.argmax(), fits.expectation.inlier_probability
        has_same_outliers = np.abs(inlier - inlier[best_index]) @ context.weights < 0.5
        precision_distance = np.sum((log_precision - log_precision[best_index]) ** 2, 1)
        distance = distances[best_index] + 2 * precision_distance
        is_near = (distance < _MAX_MERGE_DISTANCE) | (
            shares * distance < _MIN_VARIANCE_SHARE * shares[best_index]
        )
        is_member = is_unassigned & (has_same_outliers | is_near)
        pilots.append(_merge_fits(context, tree_take(fits, is_member)))
        is_unassigned &= ~is_member
    measured = [_measure_curvature(model_data, context, pilot) for pilot in pilots]
    pilots = [pilot for pilot, is_proper in measured if is_proper] or [measured[0][0]]
    pilots.sort(key=lambda pilot: -pilot.log_evidence)
    probabilities = special.softmax([pilot.log_evidence for pilot in pilots])
    pilots = pilots[: max(np.sum(probabilities >= CONSTANTS.min_probability), 1)]
    if context.observations.is_tied:
        # The evidence is that of reweighted data, which can rank solutions but gives no probabilities.
        return [_restore_tied_weights(model_data, pilots[0])]
    return pilots
