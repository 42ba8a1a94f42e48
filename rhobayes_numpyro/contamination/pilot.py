"""Fit the contamination model by the search that suits the user's model."""

import numpy as np

from ..errors import ModelError
from ..model.reader import ModelData
from ..numerics.gaussian import MAX_DENSE_DIMENSION
from ..numerics.progress import Progress, ignore_progress
from ..optimization.basin_hopping import find_other_modes
from ..optimization.derivative_free import approximate_bayes_posterior, compute_pointwise_batch
from ..optimization.likelihood import Likelihood
from ..optimization.modes import (
    MAX_SMALL_DIMENSION,
    compute_prior_approximation,
    find_regular_mode,
    is_overparameterized,
    list_initial_fits,
    run_initial_ascent,
)
from ..optimization.smoothness import is_nonsmooth
from .constants import CONSTANTS
from .derivative_free_search import search_without_gradients
from .mode_search import search_modes
from .observations import describe_observations
from .result import Pilot, PilotKind
from .sampling_search import search_by_sampling


@np.errstate(all="ignore")  # a start may be so far off that densities are infinite or NaN
def fit_pilots(model_data: ModelData, progress: Progress = ignore_progress) -> list[Pilot]:
    """The solutions that have evidence, the most probable first.

    The search has a seed of its own, so that every seed of a sampler has the same target.
    """
    rng, has_gradient = np.random.default_rng(0), not is_nonsmooth(model_data)
    may_have_mode = has_gradient and not is_overparameterized(model_data)
    center = compute_prior_approximation(model_data).center[None]
    observations = describe_observations(
        model_data, Likelihood(model_data, has_gradient=may_have_mode).evaluate(center).sites
    )
    if not has_gradient:
        return [search_without_gradients(model_data, observations, rng)]
    central = observations.weights * (observations.median_distance <= CONSTANTS.tail_start)
    start, *others = list_initial_fits(model_data, central)
    # A value outside the support says nothing about θ or the other outliers, nor does a factor's 0.
    is_possible = np.any([(fit.l > -np.inf) & (fit.l != 0) for fit in (start, *others)], 0)
    observations = observations._replace(weights=observations.weights * is_possible)
    reference, is_regular = find_regular_mode(model_data, start, central, rng)
    if is_regular or (may_have_mode and model_data.d <= MAX_SMALL_DIMENSION):
        pilots = search_modes(model_data, observations, reference, others, progress)
    else:
        pilots = [
            search_by_sampling(
                model_data, observations, start._replace(weights=central), rng, progress
            )
        ]
    return [pilot._replace(has_ties=observations.is_tied) for pilot in pilots]


def fit_bayes_pilot(model_data: ModelData) -> Pilot:
    """A start for the ordinary posterior, in which nothing is set aside."""
    rng, has_unvisited_modes = np.random.default_rng(0), False
    if is_nonsmooth(model_data):
        kind, approximation = PilotKind.NONSMOOTH, approximate_bayes_posterior(model_data, rng)
        l = compute_pointwise_batch(model_data, approximation.center[None])[0].astype(float)
    else:
        start, *starts = list_initial_fits(model_data, model_data.weights)
        fit, is_regular = find_regular_mode(model_data, start, model_data.weights, rng)
        if fit is not start and model_data.d <= (
            MAX_DENSE_DIMENSION if is_regular else MAX_SMALL_DIMENSION
        ):
            other_modes, has_unvisited_modes = find_other_modes(
                model_data, [fit], starts, [model_data.weights]
            )
            best = max(
                [fit, *other_modes],
                key=lambda f: (
                    f.log_prior + np.nan_to_num(f.l) @ f.weights + f.approximation.log_volume
                ),
            )
            fit, is_regular = best, is_regular or best is not fit
        fit = fit if is_regular else run_initial_ascent(model_data, start, model_data.weights)
        kind, approximation, l = (
            PilotKind.MODE if is_regular else PilotKind.NO_REGULAR_MODE,
            fit.approximation,
            fit.l,
        )
    if (is_impossible := ~(l > -1e30) & model_data.is_active).any():
        raise ModelError(
            "Standard Bayes cannot start: the density at "
            f"{model_data.describe_row(int(is_impossible.argmax()))} "
            "is zero at the best parameter value found. Remove that observation, or use rho=True."
        )
    no_floor = np.full(len(l), -np.inf)
    return Pilot(
        kind, approximation, l, no_floor, no_floor, has_unvisited_modes=has_unvisited_modes
    )
