"""Expectation-maximisation of the contamination model, from many starts at once."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..numerics.arrays import tree_set, tree_take
from ..numerics.progress import Progress
from ..optimization.likelihood import Likelihood
from ..optimization.newton import NewtonState, maximize_newton
from .components import Context
from .constants import CONSTANTS
from .expectation import Expectation, compute_expectation, fit_cluster
from .leverage import make_empty_covariates
from .mixture import Mixture
from .observations import Observations
from .residuals import Residuals, compute_residuals
from .submodels import ClusterStart, Submodel, initialize_mixture

_MAX_ITERATIONS = 40
_TOLERANCE = 0.02  # the gain in the objective at which a fit has converged
MAX_EVIDENCE_DEFICIT = 6.0  # the deficit in log-evidence at which a fit is abandoned


class MixtureFits(NamedTuple):
    """Fits of θ and of the mixture, on the leading axis of every array."""

    state: NewtonState
    mixture: Mixture
    expectation: Expectation

    @property
    def objective(self) -> np.ndarray:
        """The log-density of the data and θ, with the mixture's parameters integrated out."""
        return np.fmax(self.expectation.objective + self.state.evaluation.log_prior, -np.inf)

    @property
    def log_evidence(self) -> np.ndarray:
        """With θ integrated out too, by Laplace's method."""
        factor = self.state.factor
        return (
            self.objective + np.linalg.slogdet(factor)[1] + factor.shape[1] * np.log(2 * np.pi) / 2
        )


def evaluate_fits(
    context: Context, state: NewtonState, mixture: Mixture, may_remove: bool = True
) -> MixtureFits:
    """The E-step at these parameters. For `may_remove`, see `compute_expectation`."""
    residuals = compute_residuals(context.observations, state.evaluation)
    return MixtureFits(state, mixture, compute_expectation(context, residuals, mixture, may_remove))


@np.errstate(invalid="ignore")
def compute_evidence_covariance(context: Context, fits: MixtureFits, index: int) -> np.ndarray:
    """Over samples of the data, of each fit's log-evidence less that of fit `index`."""
    log_density, weights = fits.expectation.log_density, context.weights
    ratios = np.nan_to_num(log_density - log_density[index], posinf=0, neginf=0)
    ratios -= np.average(ratios, 1, weights)[:, None]
    return ratios * weights @ ratios.T


def compute_missing_information(
    context: Context, fits: MixtureFits, log_evidence: np.ndarray
) -> float:
    """The information on a location that is lost by not knowing the outliers, in rows.

    It is Louis's (1982) missing information, when the fits have this `log_evidence`.
    """
    probabilities, inlier = special.softmax(log_evidence), fits.expectation.inlier_probability
    outlying = probabilities @ ((1 - inlier) * fits.expectation.z_squared)
    return float((probabilities @ inlier * outlying) @ context.weights)


def has_borderline_rows(
    context: Context, fits: MixtureFits, log_evidence: np.ndarray, extra_row_count: float = 0
) -> bool:
    """Whether the missing information is a notable share of all."""
    limit = CONSTANTS.borderline_share * context.weights.sum() + CONSTANTS.borderline_row_count
    return bool(compute_missing_information(context, fits, log_evidence) > limit + extra_row_count)


def compute_evidence_deficits(
    context: Context, fits: MixtureFits, is_kept: np.ndarray | bool = True
) -> np.ndarray:
    """How far each log-evidence lies below the best that `is_kept`.

    If rows are borderline, it is how far beyond its sampling error.
    """
    evidence = np.where(is_kept, fits.log_evidence, -np.inf)
    deficits = evidence.max() - evidence
    if not has_borderline_rows(context, fits, evidence):
        return deficits
    variances = np.diag(compute_evidence_covariance(context, fits, evidence.argmax()))
    return deficits - CONSTANTS.evidence_margin * np.sqrt(variances)


def has_enough_inliers(context: Context, inlier: np.ndarray) -> np.ndarray:
    """Whether the inliers hold their share of the weight, and half of it outside the most frequent value."""
    weights, share = context.weights, 1 - CONSTANTS.max_outlier_share
    varied = weights * ~context.observations.is_most_frequent
    return (np.vecdot(inlier, weights) >= share * weights.sum(-1)) & (
        np.vecdot(inlier, varied) >= share / 2 * varied.sum(-1)
    )


def compute_distances(context: Context, l: np.ndarray, inlier: np.ndarray) -> np.ndarray:
    """The squared Mahalanobis distance between each pair of fits, measured by their log-densities.

    So fits that only swap the labels of parameters coincide.
    """
    l = np.fmax(l / context.observations.temperature, -1e3)
    distances = np.zeros((len(l), len(l)))
    for i in range(1, len(l)):
        squares = np.maximum(inlier[:i], inlier[i]) * (l[:i] - l[i]) ** 2
        distances[i, :i] = distances[:i, i] = squares @ context.weights
    return distances


def _find_redundant(context: Context, fits: MixtureFits) -> np.ndarray:
    """The fits that a better one of the same submodel has reached."""
    mixture, objective = fits.mixture, fits.objective
    submodel = np.c_[mixture.is_present, mixture.region_covariate, mixture.is_wide]
    is_near = (
        compute_distances(context, fits.state.evaluation.l, fits.expectation.inlier_probability)
        < 0.3
    )
    rank = np.argsort(np.argsort(-objective))
    return (is_near & (submodel == submodel[:, None]).all(-1) & (rank < rank[:, None])).any(1)


def maximize_expectation(
    likelihood: Likelihood,
    context: Context,
    fits: MixtureFits,
    updates_theta: np.ndarray | bool = True,
) -> tuple[NewtonState, Residuals, Mixture]:
    """The M-step: for the odds; and for θ and the cluster where `updates_theta`."""
    state = fits.state
    indices = np.flatnonzero(np.broadcast_to(updates_theta, state.is_stale.shape))
    if indices.size:
        weights = (context.observations.weights * fits.expectation.inlier_probability)[indices]
        state = tree_set(
            state, indices, maximize_newton(likelihood, tree_take(state, indices), weights)
        )
    residuals = compute_residuals(context.observations, state.evaluation)
    fitted = fit_cluster(context, residuals, fits.expectation)
    mixture = tree_set(fits.expectation.next_mixture, indices, tree_take(fitted, indices))
    return state, residuals, mixture


def step_em(
    likelihood: Likelihood, context: Context, fits: MixtureFits, updates_theta: np.ndarray
) -> tuple[MixtureFits, np.ndarray]:
    """A step is kept if the objective rises and enough inliers remain."""
    state, residuals, mixture = maximize_expectation(likelihood, context, fits, updates_theta)
    proposed = MixtureFits(state, mixture, compute_expectation(context, residuals, mixture))
    with np.errstate(invalid="ignore"):
        gain = np.fmax(proposed.objective - fits.objective, 0)
    was_valid, is_valid = (
        has_enough_inliers(context, c.expectation.inlier_probability) for c in (fits, proposed)
    )
    gain[was_valid & ~is_valid] = 0
    return tree_set(fits, gain > 0, tree_take(proposed, gain > 0)), gain


def run_em(
    likelihood: Likelihood, context: Context, fits: MixtureFits, progress: Progress
) -> MixtureFits:
    """Iterate until each fit has converged, duplicates another, or trails by `MAX_EVIDENCE_DEFICIT`.

    The first is always kept, in case those that lead it end with too few inliers.
    """
    updates_theta, is_active = np.ones((2, len(fits.objective)), bool)
    gain = np.zeros(len(updates_theta))
    for iteration in range(_MAX_ITERATIONS):
        progress(0)
        tolerance = np.clip(gain / 30, _TOLERANCE, 25 * _TOLERANCE)  # larger if it converges fast
        indices, gain = np.flatnonzero(is_active), np.zeros(len(updates_theta))
        stepped, gain[indices] = step_em(
            likelihood, context, tree_take(fits, indices), updates_theta[indices]
        )
        fits = tree_set(fits, indices, stepped)
        # If a step of both fails, the odds take one alone before the fit stops.
        is_active &= (gain > tolerance) | updates_theta & (gain == 0)
        is_removed = fits.expectation.next_mixture.is_present != fits.mixture.is_present
        is_active |= is_removed.any(1) & (gain > 0)
        updates_theta = gain > 0
        if iteration:
            is_valid = has_enough_inliers(context, fits.expectation.inlier_probability)
            is_kept = (is_valid | ~is_valid.any()) & ~_find_redundant(context, fits)
            # The threshold comes from a kept fit, or a duplicate could prune all the others.
            if is_valid.any():
                max_remaining_gain = 10 * gain + fits.expectation.removal_gain * is_active
                is_kept &= (
                    compute_evidence_deficits(context, fits, is_kept) - max_remaining_gain
                    <= MAX_EVIDENCE_DEFICIT
                )
            is_kept[0] = True
            kept = tree_take((fits, updates_theta, is_active, gain), is_kept)
            fits, updates_theta, is_active, gain = kept
        if not is_active.any():
            break
    return fits


def fit_mixture(observations: Observations, residuals: Residuals) -> tuple[np.ndarray, float]:
    """log δ and the objective at one fixed θ, from a start without a cluster and two with one."""
    context = Context(observations, make_empty_covariates(len(observations.weights)))
    residuals = tree_take(residuals, [0, 0, 0])
    mixture = initialize_mixture(
        context,
        residuals,
        [*map(Submodel, (ClusterStart.NO_CLUSTER, ClusterStart.SHIFT, ClusterStart.WIDE))],
    )
    current = compute_expectation(context, residuals, mixture)
    for _ in range(_MAX_ITERATIONS):
        proposed = compute_expectation(context, residuals, fit_cluster(context, residuals, current))
        gain = proposed.objective - current.objective
        current = tree_set(current, gain > 0, tree_take(proposed, gain > 0))
        if not (gain > _TOLERANCE).any():
            break
    is_valid = has_enough_inliers(context, current.inlier_probability)
    best = np.argmax(np.where(is_valid | (not is_valid.any()), current.objective, -np.inf))
    return current.log_floor[best], float(current.objective[best])
