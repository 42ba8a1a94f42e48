"""The sampling covariance of θ when the floor is fitted too, by the Bayesian bootstrap."""

import numpy as np
from scipy import special

from ..numerics.arrays import tree_take
from ..numerics.gaussian import GaussianApproximation
from ..optimization.likelihood import Likelihood
from ..optimization.objective import PROBE_STEP
from .components import Context
from .constants import CONSTANTS
from .em import MixtureFits, compute_evidence_covariance, compute_missing_information, evaluate_fits
from .fixed_point import compute_em_step, solve_fixed_point
from .residuals import compute_residuals
from .result import Pilot

_RESAMPLE_COUNT = 32
_WINSOR_LEVEL = 0.9
_MIN_SIGNIFICANCE = 2.0


def bag_evidence(context: Context, fits: MixtureFits) -> MixtureFits:
    """The fits with their probabilities averaged over resamples (Huggins and Miller 2023).

    Under a wrong model the evidence is overconfident: another sample would favour another solution.
    """
    evidence, rng = fits.log_evidence, np.random.default_rng(0)
    covariance = compute_evidence_covariance(context, fits, 0)
    covariance += (1e-6 + 1e-9 * covariance) * np.eye(len(evidence))
    noise = np.linalg.cholesky(covariance) @ rng.standard_normal((len(evidence), 1000))
    log_probabilities = special.log_softmax(evidence[:, None] + np.c_[noise, -noise], 0)
    bagged = special.logsumexp(log_probabilities, 1, 1 / 2000) + special.logsumexp(evidence)
    objective = fits.expectation.objective + bagged - evidence
    return fits._replace(expectation=fits.expectation._replace(objective=objective))


def _set_weights(context: Context, weights: np.ndarray) -> Context:
    """The context in which each observation counts `weights` times."""
    observations = context.observations
    return context._replace(
        observations=observations._replace(weights=weights / observations.temperature)
    )


def estimate_floor_direction(
    approximation: GaussianApproximation, effects: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The whitened direction in which the floor moves θ: the weighted sum of the rows' `effects`.

    By backward elimination, each parameter that it moves by under `_MIN_SIGNIFICANCE` standard
    errors is held fixed. Otherwise the noise of that sum would widen every interval.
    """
    direction, noise = effects @ weights, effects * weights @ effects.T
    axes = approximation.factor / approximation.sd[:, None]  # a row for each parameter
    products = axes @ noise
    while len(axes):
        significance = np.abs(axes @ direction) / np.sqrt(np.vecdot(products, axes).clip(1e-30))
        if significance[index := significance.argmin()] >= _MIN_SIGNIFICANCE:
            return direction
        held = axes[index] / np.linalg.norm(axes[index])
        direction = direction - held * (held @ direction)
        overlaps = (axes @ held)[:, None]
        axes = np.delete(axes - overlaps * held, index, 0)
        products = np.delete(products - overlaps * (held @ noise), index, 0)
    return np.zeros_like(direction)


def correct_small_sample(
    covariance: np.ndarray, direction: np.ndarray, missing_information: float
) -> np.ndarray:
    """The whitened `covariance`, with more variance in the `direction` in which the floor moves θ.

    A sample that lacks its population's tail is biased along that direction, and its resamples vary
    least there. The error of both falls with the missing information.
    """
    direction = direction / (np.linalg.norm(direction) + 1e-30)
    excess = max(direction @ covariance @ direction - 1, 0)
    multiple, half_information = CONSTANTS.small_sample_correction
    multiple /= 1 + missing_information / half_information
    return covariance + multiple * excess * np.outer(direction, direction)


def _refit_resamples(
    likelihood: Likelihood, context: Context, fits: MixtureFits, log_evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The row weights of each resample, and θ of its refit from the one of `fits` that it favours."""
    rng, weights = np.random.default_rng(0), context.weights
    fits = evaluate_fits(context, fits.state, fits.mixture, may_remove=False)
    offsets = compute_em_step(likelihood, context, fits)[0]
    # Random numbers go to the rows by their rank, so that the order of the data has no effect.
    residuals = compute_residuals(context.observations, tree_take(fits.state.evaluation, [0]))
    order = np.argsort((np.arctan(residuals.low) + np.arctan(residuals.high))[0])
    order = order[weights[order] > 0]
    counts = np.zeros((_RESAMPLE_COUNT, len(weights)))
    counts[:, order] = rng.gamma(weights[order, None], size=(len(order), _RESAMPLE_COUNT)).T
    log_density = np.where(weights > 0, fits.expectation.log_density, 0)
    resampled_evidence = log_evidence + (counts - weights) @ log_density.T
    chosen = np.argmax(resampled_evidence + rng.gumbel(size=resampled_evidence.T.shape).T, 1)
    resampled = _set_weights(context, counts)
    starts = evaluate_fits(resampled, *tree_take(fits[:2], chosen), may_remove=False)
    refits = solve_fixed_point(likelihood, resampled, starts, offsets[chosen])
    return counts, refits.state.evaluation.theta


def _winsorize_points(points: np.ndarray) -> np.ndarray:
    """The deviations from the median, at most twice as long as their `_WINSOR_LEVEL` quantile."""
    deviations = points - np.median(points, 0)
    lengths = np.linalg.norm(deviations, axis=1, keepdims=True)
    return deviations * (2 * np.quantile(lengths, _WINSOR_LEVEL) / lengths).clip(max=1)


def _compute_influence(
    likelihood: Likelihood,
    context: Context,
    approximation: GaussianApproximation,
    inlier: np.ndarray,
) -> np.ndarray:
    """How far each row's weight moves the whitened θ under fixed inliers, as (parameter, row)."""
    steps = PROBE_STEP * approximation.factor.T
    up, down = np.split(likelihood.evaluate(approximation.center + np.r_[steps, -steps]).l, 2)
    scores = (up - down) / (2 * PROBE_STEP * context.observations.temperature)
    influence = np.nan_to_num(scores * inlier, posinf=0, neginf=0)
    return influence / np.linalg.norm(influence, axis=0).clip(1)  # θ moves linearly for about an sd


@np.errstate(all="ignore")
def estimate_sampling_covariance(
    likelihood: Likelihood, context: Context, fits: MixtureFits, pilot: Pilot
) -> np.ndarray:
    """The covariance of θ over refits on resamples. `pilot` is the most probable solution.

    On large data each row of a subsample stands for several, as in the bag of little bootstraps
    (Kleiner et al. 2014).
    """
    approximation, inlier = pilot.approximation, special.expit(-pilot.outlier_log_odds)
    missing_information = compute_missing_information(context, fits, fits.log_evidence)
    # A solution beyond one observation's sd has another bulk, which the mixture of them represents.
    distances = np.sum(approximation.to_z(fits.state.evaluation.theta) ** 2, 1)
    fits = tree_take(fits, distances <= max(context.weights.sum(), distances.min()))
    log_evidence = fits.log_evidence
    if likelihood.rows is not None:
        inlier = inlier[likelihood.rows]
        total, context = context.weights.sum(), context.take_rows(likelihood.rows)
        context = _set_weights(context, context.weights * total / context.weights.sum())
        state = fits.state._replace(evaluation=likelihood.evaluate(fits.state.evaluation.theta))
        fits = fits._replace(state=state)
    counts, thetas = _refit_resamples(likelihood, context, fits, log_evidence)
    covariance = np.cov(_winsorize_points(approximation.to_z(thetas)).T)
    # The refits' linear part under fixed inliers is a control variate, whose covariance is known.
    weights, influence = (
        context.weights,
        _compute_influence(likelihood, context, approximation, inlier),
    )
    linear = influence @ (counts - weights).T
    covariance = covariance - np.cov(linear) + influence * weights @ influence.T
    # The variance of a Student-t, since the covariance is itself an estimate.
    covariance *= (_RESAMPLE_COUNT - 1) / (_RESAMPLE_COUNT - 3)
    floor_direction = estimate_floor_direction(approximation, influence * (1 - inlier), weights)
    covariance = correct_small_sample(covariance, floor_direction, missing_information)
    return approximation.factor @ covariance @ approximation.factor.T
