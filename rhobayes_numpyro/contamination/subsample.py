"""Large data: the rows that the starts run on, and the refinement on all rows."""

import numpy as np
from scipy import special

from ..model.reader import ModelData
from ..numerics.arrays import tree_take
from ..numerics.progress import Progress
from ..optimization.likelihood import Likelihood
from ..optimization.newton import NewtonState
from .components import CLUSTER, Context
from .constants import CONSTANTS
from .em import MixtureFits, compute_distances, evaluate_fits, run_em
from .expectation import compute_expectation
from .merge import select_fits
from .residuals import compute_residuals
from .submodels import add_tails

_ROW_COUNT = 1000
_ROWS_PER_PARAMETER = 60
_REFINED_COUNT = 3  # of the fits


def draw_subsample(model_data: ModelData, context: Context) -> np.ndarray | None:
    """Random rows of each site, and each covariate's farthest; None if the data are small.

    The farthest rows hold the rare categories and faults, and to select on covariates biases nothing.
    """
    count = max(_ROW_COUNT, _ROWS_PER_PARAMETER * model_data.d)
    if model_data.n < 3 * count:
        return None
    rng, parts = np.random.default_rng(0), []
    for site in context.observations.sites:
        rows = site.rows.start + np.flatnonzero(context.weights[site.rows])
        size = min(len(rows), max(len(rows) * count // model_data.n, _ROWS_PER_PARAMETER))
        parts += [rng.choice(rows, size, replace=False), [site.rows.start]]
    jitter = 1 + rng.random(len(context.weights), np.float32) / 100  # breaks ties at random
    for u in context.covariates.bounded_u:
        parts.append(np.argpartition(np.abs(u) * jitter, -10)[-10:])
    return np.unique(np.concatenate(parts))


def _select_distinct(context: Context, fits: MixtureFits) -> MixtureFits:
    """The best few fits that differ in θ, in their faults or in the kind of their cluster."""
    fits = select_fits(context, fits)
    (evaluation, _, _), mixture, expectation = fits
    kinds = np.c_[mixture.is_present[:, CLUSTER:], mixture.is_wide]
    is_near = (
        compute_distances(context, evaluation.l, expectation.inlier_probability)
        < evaluation.theta.shape[1]
    )
    is_repeated = np.tril(is_near & (kinds == kinds[:, None]).all(-1), -1).any(1)
    return tree_take(fits, np.flatnonzero(~is_repeated)[:_REFINED_COUNT])


def _has_excess_tail_count(context: Context, fits: MixtureFits) -> bool:
    """Whether the first fit has too many inliers beyond the cutoff, which wide noise would explain.

    A slight excess has no evidence in a subsample.
    """
    weights = context.weights * fits.expectation.inlier_probability[0]
    count = weights @ (fits.expectation.z_squared[0] > CONSTANTS.inlier_cutoff**2)
    expected = 2 * special.ndtr(-CONSTANTS.inlier_cutoff) * weights.sum()
    return bool(count > expected + 2 * np.sqrt(expected))


def refine_fits(
    likelihood: Likelihood, context: Context, fits: MixtureFits, progress: Progress
) -> MixtureFits:
    """Continue on all rows from the best fits on a subsample, which may lack rare outliers."""
    assert likelihood.rows is not None
    selected = _select_distinct(context.take_rows(likelihood.rows), fits)
    whole = Likelihood(likelihood.model_data)
    factor = selected.state.factor * np.sqrt(likelihood.weights.sum() / whole.weights.sum())
    state = NewtonState(
        whole.evaluate(selected.state.evaluation.theta), factor, np.zeros(len(factor), bool)
    )
    residuals = compute_residuals(context.observations, state.evaluation)
    mixture = add_tails(context, residuals, selected.mixture)
    start = MixtureFits(state, mixture, compute_expectation(context, residuals, mixture))
    if _has_excess_tail_count(context, start):
        state, mixture = tree_take((state, mixture), [*range(len(factor)), 0])
        mixture.is_present[-1, CLUSTER], mixture.region_covariate[-1], mixture.slope[-1] = (
            True,
            -1,
            0,
        )
        mixture.mean[-1], mixture.sd[-1] = 0, CONSTANTS.cluster_min_rms
        mixture.log_odds[-1, CLUSTER] = CONSTANTS.log_odds_prior[0]
        start = evaluate_fits(context, state, mixture)
    return run_em(whole, context, start, progress)
