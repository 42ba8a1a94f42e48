"""The search on a model whose posterior a mode represents."""

import numpy as np

from ..model.reader import ModelData
from ..numerics.arrays import tree_concatenate, tree_set, tree_take
from ..numerics.gaussian import GaussianApproximation, is_new_mode
from ..numerics.progress import Progress
from ..optimization.basin_hopping import find_other_modes
from ..optimization.likelihood import Likelihood
from ..optimization.modes import WeightedFit, find_mode, update_approximation
from .bootstrap import bag_evidence, estimate_sampling_covariance
from .calibration import calibrate_sites, estimate_temperature
from .components import Context
from .constants import CONSTANTS
from .em import MixtureFits, has_borderline_rows, has_enough_inliers, run_em
from .fixed_point import solve_fixed_point
from .leverage import measure_covariates
from .merge import merge_into_solutions, select_fits
from .observations import Observations, check_nonzero_noise
from .residual_summary import summarize_residuals
from .residuals import compute_residuals
from .result import Pilot
from .starts import (
    compute_huber_weights,
    list_starts,
    make_base_states,
    make_smallest_subset_start,
    prepare_starts,
)
from .subsample import draw_subsample, refine_fits


def _fit_huber(model_data: ModelData, observations: Observations, fit: WeightedFit) -> WeightedFit:
    """Readmit the rows that are not central, so that a parameter that only they inform reaches them."""
    is_central = fit.weights > 0
    for _ in range(4):
        evaluation = Likelihood(model_data).evaluate(fit.approximation.center[None])
        z = compute_residuals(observations, evaluation).get_nearest_z()[0]
        weights = observations.weights * np.where(is_central, 1, compute_huber_weights(z))
        if not np.any(weights > 2 * fit.weights):
            break
        fit = find_mode(model_data, fit, weights, 2)
    return fit


def _find_base_fits(
    model_data: ModelData,
    observations: Observations,
    reference: WeightedFit,
    initial_fits: list[WeightedFit],
) -> tuple[list[GaussianApproximation], bool]:
    """The Huber fit, the fit of all rows if it differs, and other modes; and whether more are likely."""
    weights, full_data_fit = observations.weights, reference
    if np.any(reference.weights != weights):
        full_data_fit = update_approximation(
            model_data, find_mode(model_data, reference, weights * (reference.l > -1e6), 3)
        )
    intermediate_weights = [weights * (observations.median_distance < limit) for limit in (12, 48)]
    weight_options = [reference.weights, full_data_fit.weights]
    other_modes, has_unvisited_modes = find_other_modes(
        model_data, [reference, full_data_fit], initial_fits, weight_options, intermediate_weights
    )
    huber = _fit_huber(model_data, observations, reference)
    fits = [
        huber,
        *[full_data_fit] * is_new_mode(full_data_fit.approximation.center, [huber.approximation]),
        *other_modes,
    ]
    return [fit.approximation for fit in fits], has_unvisited_modes


def _has_uncertain_floor(context: Context, fits: MixtureFits) -> bool:
    """Whether rows are borderline. A best fit without components has no floor, and a higher limit."""
    log_evidence = fits.log_evidence
    has_floor = fits.mixture.is_present[log_evidence.argmax()].any()
    return has_borderline_rows(
        context, fits, log_evidence, 0 if has_floor else CONSTANTS.no_floor_row_count
    )


def _converge_fits(model_data: ModelData, context: Context, fits: MixtureFits) -> MixtureFits:
    """Each fit at its fixed point, unless that is another solution with less evidence.

    The step in θ ignores the cluster, so it can descend from a local maximum of the objective.
    """
    solved = solve_fixed_point(Likelihood(model_data), context, fits)
    count, solved_count = (
        (1 - one.expectation.inlier_probability) @ context.weights for one in (fits, solved)
    )
    has_descended = (solved_count < count / 2) & (solved.log_evidence < fits.log_evidence)
    is_accepted = has_enough_inliers(context, solved.expectation.inlier_probability)
    is_accepted &= ~has_descended
    return tree_set(fits, is_accepted, tree_take(solved, is_accepted))


def _run_multistart_em(
    likelihood: Likelihood,
    context: Context,
    approximations: list[GaussianApproximation],
    progress: Progress,
) -> tuple[MixtureFits, bool]:
    """EM from every start on the rows of `likelihood`, then on all; and whether the floor is uncertain."""
    subsample_context = context if likelihood.rows is None else context.take_rows(likelihood.rows)
    base_states = make_base_states(likelihood, approximations)
    z = compute_residuals(
        subsample_context.observations, tree_take(base_states.evaluation, [0])
    ).get_nearest_z()[0]
    starts = prepare_starts(
        likelihood,
        subsample_context,
        base_states,
        list_starts(subsample_context, z, len(approximations)),
    )
    fits = run_em(likelihood, subsample_context, starts, progress)
    if _has_uncertain_floor(subsample_context, fits):
        starts = prepare_starts(
            likelihood,
            subsample_context,
            base_states,
            [make_smallest_subset_start(subsample_context, fits)],
        )
        fits = tree_concatenate([fits, run_em(likelihood, subsample_context, starts, progress)])
    if likelihood.rows is not None:
        fits = refine_fits(likelihood, context, fits, progress)
    fits = select_fits(context, fits)
    if not _has_uncertain_floor(context, fits):
        return fits, False
    return select_fits(context, _converge_fits(likelihood.model_data, context, fits)), True


def search_modes(
    model_data: ModelData,
    observations: Observations,
    reference: WeightedFit,
    initial_fits: list[WeightedFit],
    progress: Progress,
) -> list[Pilot]:
    """`reference` fits the central rows."""
    check_nonzero_noise(model_data, observations, reference.l)
    observations = observations._replace(
        temperature=min(estimate_temperature(model_data, reference), 1)
    )
    context = Context(observations, measure_covariates(model_data, observations, reference))
    approximations, has_unvisited_modes = _find_base_fits(
        model_data, observations, reference, initial_fits
    )
    has_families = all(site.family for site in observations.sites)
    contexts = (
        [context] if has_families else calibrate_sites(model_data, context, approximations[0])
    )
    likelihood = Likelihood(model_data, draw_subsample(model_data, context))
    fits_by_context, is_uncertain = zip(
        *(
            _run_multistart_em(likelihood, site_context, approximations, progress)
            for site_context in contexts
        ),
        strict=True,
    )
    pooled = select_fits(contexts[0], tree_concatenate(fits_by_context))
    best = int(np.argmax([context_fits.log_evidence[0] for context_fits in fits_by_context]))
    pooled = bag_evidence(contexts[0], pooled) if is_uncertain[best] else pooled
    pilots = merge_into_solutions(model_data, contexts[0], pooled)
    check_nonzero_noise(model_data, observations, pilots[0].l)
    if is_uncertain[best]:
        covariance = estimate_sampling_covariance(
            likelihood, contexts[best], fits_by_context[best], pilots[0]
        )
        pilots = [pilot._replace(sampling_covariance=covariance) for pilot in pilots]
    names = model_data.layout.name_elements(context.covariates.indices)
    evaluation = Likelihood(model_data).evaluate(pilots[0].approximation.center[None])
    covariates = dict(zip(names, context.covariates.bounded_u, strict=True))
    pilots[0] = pilots[0]._replace(
        residuals=summarize_residuals(contexts[0].observations, evaluation, covariates)
    )
    other_modes = tuple(approximation.center for approximation in approximations)
    return [
        pilot._replace(other_modes=other_modes, has_unvisited_modes=has_unvisited_modes)
        for pilot in pilots
    ]
