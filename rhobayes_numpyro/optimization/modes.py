"""Modes of weighted posteriors, from points of the prior."""

from typing import NamedTuple

import numpy as np

from ..contrast import is_finite_density
from ..errors import ModelError
from ..model.reader import ModelData
from ..numerics.gaussian import MAX_DENSE_DIMENSION, GaussianApproximation
from .objective import Objective

# Up to this d, a mode is used whatever its Laplace error, and the supremum is searched directly.
MAX_SMALL_DIMENSION = 10
LARGE_ROW_COUNT = 2000  # from which fewer starts are made
MAX_NEWTON_DIMENSION = 64  # parameters for which the full Hessian is cheap to update
MAX_LAPLACE_DIMENSION = 2000  # parameters for which one full Hessian is affordable
_LARGE_SAMPLE_ROW_COUNT = 150  # for each parameter


class WeightedFit(NamedTuple):
    """The mode of the posterior of weighted data is `approximation.center`."""

    approximation: GaussianApproximation
    weights: np.ndarray
    l: np.ndarray
    log_prior: float

    def make_objective(self, model_data: ModelData) -> Objective:
        return Objective.for_posterior(model_data, self.weights, self.l)


def is_large_sample(model_data: ModelData) -> bool:
    """Whether there are so many observations for each parameter that a fit need not be precise."""
    return model_data.n > _LARGE_SAMPLE_ROW_COUNT * model_data.d


def is_overparameterized(model_data: ModelData) -> bool:
    """Whether there are so many parameters that the model could nearly interpolate its data."""
    n, d = model_data.n, model_data.d
    return d >= n or (
        d > MAX_SMALL_DIMENSION and d > n / (20 if model_data.layout.is_hierarchical else 4)
    )


def compute_prior_approximation(model_data: ModelData) -> GaussianApproximation:
    """The prior's medians, with scales that the data will have narrowed."""
    if not len(model_data.prior_draws):
        return GaussianApproximation(
            np.zeros(model_data.d), np.ones(model_data.d) / np.sqrt(model_data.n)
        )
    low, middle, high = np.quantile(model_data.prior_draws, [0.25, 0.5, 0.75], axis=0)
    return GaussianApproximation(
        middle, np.where(high > low, high - low, 1.0) / np.sqrt(model_data.n)
    )


def check_densities(model_data: ModelData, l_batch: np.ndarray) -> None:
    """Refuse data that no parameter value explains: `l_batch` are l at varied points."""
    if (is_nan := np.isnan(l_batch).all(0) & model_data.is_active).any():
        raise model_data.make_nan_error(model_data.describe_row(int(is_nan.argmax())))
    impossible = ~(l_batch > -np.inf).any(0) & model_data.is_active
    if impossible.sum() >= model_data.n / 2:
        raise ModelError(
            f"{impossible.sum()} of {model_data.n} observations have zero density at every point tried, "
            f"the first at {model_data.describe_row(int(impossible.argmax()))}. Choose a distribution whose "
            "support holds the data, and priors on the data's scale."
        )


def list_initial_fits(model_data: ModelData, weights: np.ndarray) -> list[WeightedFit]:
    """Points from the prior, not yet optimised; the best for the weighted data first."""
    approximation = compute_prior_approximation(model_data)
    draws = model_data.prior_draws[: 24 if model_data.n < LARGE_ROW_COUNT else 6]
    shrink = np.resize([1, 1, 0.3, 0.03, 1, 0.003], len(draws))[:, None]
    near_zero = np.full(model_data.d, 1e-20)  # the gradient of a Bernoulli is wrong at a logit of 0
    objective, fits = Objective.for_posterior(model_data, model_data.weights), []
    for theta in (
        near_zero,
        approximation.center,
        *(approximation.center + shrink * (draws - approximation.center)),
    ):
        _, log_prior, l = objective.compute_terms(theta)
        fits.append(WeightedFit(approximation.move_to(theta), model_data.weights, l, log_prior))
    check_densities(model_data, l_batch := np.array([fit.l for fit in fits]))
    priors = np.array([fit.log_prior for fit in fits])
    if not np.isfinite(priors).any():
        names = [s.name for s in model_data.layout.ordinary_sites or model_data.layout.parameters]
        raise ModelError(
            f"The density of sites {names} is zero or NaN at every point tried. Check their "
            "arguments, and that their observations lie in their support."
        )
    # The square root keeps a few huge losses from deciding alone.
    terms = np.nan_to_num(np.c_[l_batch.clip(-1e12), priors], nan=-1e12).clip(max=0)
    losses = np.sqrt(-terms) @ np.r_[weights * (l_batch > -np.inf).any(0), 1]
    return [fits[i] for i in np.argsort(losses)]


def update_approximation(model_data: ModelData, fit: WeightedFit) -> WeightedFit:
    """The fit with an approximation that suits its weights: a diagonal one if the full one is expensive."""
    objective = fit.make_objective(model_data)
    if model_data.d > MAX_NEWTON_DIMENSION:
        return fit._replace(approximation=objective.fit_diagonal(fit.approximation))
    return fit._replace(
        approximation=objective.fit_laplace(fit.approximation, 3, is_large_sample(model_data))[0]
    )


def find_mode(
    model_data: ModelData,
    fit: WeightedFit,
    weights: np.ndarray,
    round_count: int = 8,
    step_count: int = 30,
    is_precise: bool = False,
) -> WeightedFit:
    """Move from `fit` to the mode under new weights, updating the approximation if that is far.

    Unless it `is_precise`, the fit is good to a small part of one observation's standard deviation.
    """
    tolerance = (
        0.03 if is_precise or not is_large_sample(model_data) else 0.003 * np.sqrt(model_data.n)
    )
    for remaining in reversed(range(round_count)):
        weights = np.where(is_finite_density(fit.l), weights, 0)
        objective = Objective.for_posterior(model_data, weights, fit.l)
        theta = objective.maximize(
            fit.approximation, step_count + model_data.d // 4, tolerance
        ).theta
        _, log_prior, l = objective.compute_terms(theta)
        gradient = fit.approximation.transform_gradient(objective(theta)[1])
        used = weights > 0
        is_rescaled = used.any() and abs(np.mean(l[used] - fit.l[used])) > 1.5
        fit = WeightedFit(fit.approximation.move_to(theta), weights, l, log_prior)
        if not remaining or (np.abs(gradient).max() < 3.3 * tolerance and not is_rescaled):
            break
        fit = update_approximation(model_data, fit)
    return fit


def find_regular_mode(
    model_data: ModelData, start: WeightedFit, weights: np.ndarray, rng: np.random.Generator
) -> tuple[WeightedFit, bool]:
    """The mode, and whether the curvature there describes the posterior."""
    if is_overparameterized(model_data) or model_data.d > MAX_LAPLACE_DIMENSION:
        return start, False
    fit = find_mode(
        model_data,
        start,
        weights,
        12 if model_data.d <= MAX_SMALL_DIMENSION else 6,
        is_precise=True,
    )
    objective = fit.make_objective(model_data)
    approximation, is_proper = objective.fit_laplace(
        fit.approximation, 10 if model_data.d <= MAX_DENSE_DIMENSION else 2
    )
    is_nearly_gaussian = (
        model_data.d <= MAX_SMALL_DIMENSION
        or objective.compute_laplace_error(approximation, rng) < 1
    )
    # The estimate is noisy, so a larger one has to stay within the limit several times.
    is_nearly_gaussian = is_nearly_gaussian or all(
        objective.compute_laplace_error(approximation, rng) < 2 + model_data.d / 10
        for _ in range(4)
    )
    return fit._replace(approximation=approximation), is_proper and is_nearly_gaussian


def run_initial_ascent(
    model_data: ModelData, start: WeightedFit, weights: np.ndarray
) -> WeightedFit:
    """A few steps of ascent, to reach the data. Group scales are fixed: the joint mode has them at 0."""
    (center, factor), layout = start.approximation, model_data.layout
    constrained_approximation = GaussianApproximation(
        center, factor * ~layout.mask_elements(layout.group_scales)
    )
    fit = find_mode(
        model_data,
        start._replace(approximation=constrained_approximation),
        weights,
        round_count=1,
        step_count=5,
    )
    return fit._replace(
        approximation=fit.make_objective(model_data).fit_diagonal(
            GaussianApproximation(fit.approximation.center, factor)
        )
    )
