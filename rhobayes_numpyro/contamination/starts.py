"""Starts of the search: trimmed fits within half-spaces of the residuals and the covariates."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ..numerics.arrays import tree_set, tree_take
from ..numerics.gaussian import GaussianApproximation
from ..optimization.likelihood import Likelihood
from ..optimization.newton import NewtonState, maximize_newton
from .components import Context
from .constants import CONSTANTS
from .em import MixtureFits
from .expectation import compute_expectation
from .observations import Observations, compute_quantile
from .residuals import compute_residuals
from .submodels import ALL_FAULTS, ClusterStart, Submodel, initialize_mixture

_STEP_COUNT = 2  # C-steps


class Start(NamedTuple):
    """A fit that begins at base fit `base_fit_index` and, unless `subset` is None, is trimmed within it."""

    base_fit_index: int
    subset: np.ndarray | None
    submodel: Submodel = Submodel()


def make_base_states(
    likelihood: Likelihood, approximations: list[GaussianApproximation]
) -> NewtonState:
    scale = np.sqrt(likelihood.model_data.weights.sum() / likelihood.weights.sum())
    evaluation = likelihood.evaluate(
        np.array([approximation.center for approximation in approximations])
    )
    factors = scale * np.array(
        [approximation.to_dense().factor for approximation in approximations]
    )
    return NewtonState(evaluation, factors, np.zeros(len(approximations), bool))


def compute_huber_weights(z: np.ndarray) -> np.ndarray:
    """Weights that bound a row's influence on a location, and end it where the row would inflate a scale."""
    size = np.abs(z) / CONSTANTS.inlier_cutoff + 1e-9
    return (1 / size).clip(max=1) * (12 / size).clip(max=1) ** 3


def _mask_below_quantile(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return values <= compute_quantile(values, weights, CONSTANTS.subset_share)


def _list_region_starts(context: Context, z: np.ndarray) -> list[Start]:
    """Starts without one end of a covariate: those ends at which the residuals `z` are largest."""
    weights, u = context.weights, context.covariates.bounded_u
    squares, regions = np.minimum(z**2, CONSTANTS.tail_start**2), []
    excess = weights * (squares - np.average(squares, weights=weights))
    for side in (1.0, -1.0):
        for column, subset in enumerate(_mask_below_quantile(side * u, weights)):
            if total := weights @ ~subset:
                start = Start(0, subset, Submodel(ClusterStart.SHIFT, column, side))
                regions.append((excess @ ~subset / np.sqrt(total), start))
    # On many rows, this ranking is reliable.
    regions.sort(key=lambda region: -region[0])
    return [start for _, start in regions[: 2 if np.count_nonzero(weights) > 500 else 6]]


def list_starts(context: Context, z: np.ndarray, base_fit_count: int) -> list[Start]:
    """The submodel without outliers comes first. `z` are the residuals at the first base fit."""
    weights, u, all_rows = context.weights, context.covariates.bounded_u, context.weights > 0
    starts = [Start(0, None, Submodel(ClusterStart.NO_COMPONENTS))]
    starts += [
        Start(0, all_rows, Submodel(cluster))
        for cluster in (ClusterStart.NO_CLUSTER, ClusterStart.WIDE, ClusterStart.SHIFT)
    ]
    if context.observations.binary_share < 0.99:  # or a half-space of z would hold one outcome
        starts += [Start(0, _mask_below_quantile(sign * z, weights)) for sign in (1, -1)]
    for index, leverage in enumerate(context.covariates.leverage):
        starts.append(Start(0, leverage < CONSTANTS.inlier_cutoff, Submodel(fault=index)))
    if len(u):
        central = _mask_below_quantile(np.abs(u).max(0), weights)
        starts.append(Start(0, central, Submodel(fault=ALL_FAULTS)))
    for base_fit_index in range(1, base_fit_count):
        starts += [
            Start(base_fit_index, None, Submodel(ClusterStart.NO_CLUSTER)),
            Start(base_fit_index, all_rows),
        ]
    return starts + _list_region_starts(context, z)


def make_smallest_subset_start(context: Context, fits: MixtureFits) -> Start:
    """The smallest set of inliers that is allowed, away from the outliers of the best fit.

    A skewed sample may have a second, tighter bulk there, to which EM from the other starts is slow.
    """
    best = tree_take(fits, [fits.log_evidence.argmax()])
    z = compute_residuals(context.observations, best.state.evaluation).get_nearest_z()[0]
    z *= np.copysign(1, np.sign(z) * (1 - best.expectation.inlier_probability[0]) @ context.weights)
    return Start(0, z <= compute_quantile(z, context.weights, 1 - CONSTANTS.max_outlier_share))


def get_trimmed_share(observations: Observations) -> float:
    """A trimmed fit keeps half of the rows that differ from the most frequent value, too."""
    mode_share = np.average(observations.is_most_frequent, weights=observations.weights)
    return max(CONSTANTS.trimmed_share, (1 + mode_share) / 2)


def _run_concentration_steps(
    likelihood: Likelihood, context: Context, state: NewtonState, subsets: np.ndarray
) -> NewtonState:
    """C-steps (Rousseeuw and Van Driessen 2006), then a fit of the rows within the cutoff.

    A trimmed row keeps a small weight, so that a parameter that only it informs stays with it.
    """
    weights, share = context.observations.weights, get_trimmed_share(context.observations)
    levels = (share * weights.sum() / (subsets @ weights)).clip(max=0.999)[:, None]
    trimmed_weight = 0.1 / (1 + np.sum(context.covariates.leverage**4, 0))
    # Without the rows of a far covariate, the curvature may be smaller by orders of magnitude.
    is_stale = (~subsets * weights @ context.covariates.leverage.T**2 > weights.sum()).any(1)
    for step in range(_STEP_COUNT + 1):
        size = np.abs(compute_residuals(context.observations, state.evaluation).get_nearest_z())
        limit = compute_quantile(size, weights * subsets, levels)
        if step == _STEP_COUNT:
            limit = CONSTANTS.inlier_cutoff * (limit / stats.halfnorm.ppf(levels)).clip(1)
        inlier_weights = np.where(
            subsets & (size <= limit), 1, trimmed_weight / (1 + size.clip(max=1e100) ** 2)
        )
        state = state._replace(is_stale=is_stale & (step == 0))
        state = maximize_newton(
            likelihood, state, weights * inlier_weights, 2 if step else 6, 1.0, step == 0
        )
    # The evidence needs a measured Hessian.
    return maximize_newton(
        likelihood, state._replace(is_stale=np.ones_like(is_stale)), weights * inlier_weights
    )


def prepare_starts(
    likelihood: Likelihood, context: Context, base_states: NewtonState, starts: list[Start]
) -> MixtureFits:
    keys = [(start.base_fit_index, id(start.subset)) for start in starts]
    distinct = dict(zip(keys, starts, strict=True))  # submodels may share a trimmed fit
    distinct_starts = list(distinct.values())
    state = tree_take(base_states, [start.base_fit_index for start in distinct_starts])
    if indices := [i for i, start in enumerate(distinct_starts) if start.subset is not None]:
        subsets = np.array([distinct_starts[i].subset for i in indices])
        state = tree_set(
            state,
            indices,
            _run_concentration_steps(likelihood, context, tree_take(state, indices), subsets),
        )
    state = tree_take(state, [list(distinct).index(key) for key in keys])
    residuals = compute_residuals(context.observations, state.evaluation)
    mixture = initialize_mixture(context, residuals, [start.submodel for start in starts])
    return MixtureFits(state, mixture, compute_expectation(context, residuals, mixture))
