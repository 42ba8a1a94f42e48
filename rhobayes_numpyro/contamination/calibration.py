"""Sites without a closed-form residual: their temperature, their surprisal and their direction."""

import numpy as np
from scipy import stats

from ..model.reader import ModelData
from ..numerics.gaussian import GaussianApproximation
from ..optimization.likelihood import Evaluation, Likelihood
from ..optimization.modes import WeightedFit, find_mode, update_approximation
from ..optimization.objective import PROBE_STEP
from .components import Context
from .constants import CONSTANTS
from .events import find_direction, has_normal_events
from .observations import compute_quantile
from .residuals import calibrate_surprisal, compute_residuals
from .starts import Start, make_base_states, prepare_starts


def estimate_temperature(model_data: ModelData, reference: WeightedFit) -> float:
    """τ for factors that are τ times a log-likelihood: their scores' variance over their curvature.

    Outliers inflate that ratio in some directions, so the lower median over the directions is taken.
    Too small a τ would make outliers of good rows, so it is raised by three standard errors.
    """
    if not all(site.is_factor for site in model_data.layout.sites):
        return 1.0
    with np.errstate(invalid="ignore"):
        scores = [
            up - down
            for up, down in reference.make_objective(model_data).probe_pointwise(
                reference.approximation
            )
        ]
    ratios = (
        np.nan_to_num(scores, posinf=0, neginf=0) ** 2 @ reference.weights / (2 * PROBE_STEP) ** 2
    )
    margin = 1 + 3 * np.sqrt(2 / reference.weights.sum())
    return float(np.clip(margin * np.quantile(ratios, 0.5, method="lower"), 1e-6, None))


def _list_contexts(context: Context, evaluation: Evaluation) -> list[Context]:
    """`context`, and one with signed residuals if it has Normal events. `evaluation` is a trimmed fit."""
    observations = context.observations
    z = compute_residuals(observations, evaluation).get_nearest_z()[0]
    weights = observations.weights * (z > CONSTANTS.inlier_cutoff)
    sites = [
        site._replace(direction=find_direction(site.values, own, weights[site.rows]))
        if not site.family and has_normal_events(site.values, own) and weights[site.rows].any()
        else site
        for site, own in zip(observations.sites, evaluation.sites, strict=True)
    ]
    signed = context._replace(observations=observations._replace(sites=sites))
    return [context, signed] if any(site.direction is not None for site in sites) else [context]


def calibrate_sites(
    model_data: ModelData, context: Context, approximation: GaussianApproximation
) -> list[Context]:
    """A context for each kind of residual of the sites without a family, calibrated at a trimmed fit."""
    observations, likelihood = context.observations, Likelihood(model_data)
    base_states, start = (
        make_base_states(likelihood, [approximation]),
        Start(0, context.weights > 0),
    )
    evaluation, factor, _ = prepare_starts(likelihood, context, base_states, [start]).state
    z = compute_residuals(observations, evaluation).get_nearest_z()[0]
    fit = WeightedFit(
        GaussianApproximation(evaluation.theta[0], factor[0]),
        observations.weights,
        evaluation.l[0],
        0.0,
    )
    if all(site.is_factor for site in model_data.layout.sites):
        scale = compute_quantile(z, observations.weights, 0.5) / stats.halfnorm.median()
        fit = find_mode(model_data, fit, observations.weights * (z < CONSTANTS.tail_start * scale))
        temperature = estimate_temperature(model_data, update_approximation(model_data, fit))
        observations = observations._replace(temperature=temperature)
    observations = calibrate_surprisal(observations, fit.l, z < CONSTANTS.tail_start)
    return _list_contexts(context._replace(observations=observations), evaluation)
