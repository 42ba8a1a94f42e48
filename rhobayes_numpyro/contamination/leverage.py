"""The covariates of each observation, read from the model's sensitivity to its parameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ..model.parameters import SiteParameters
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.gaussian import GaussianApproximation
from ..optimization.likelihood import Likelihood
from ..optimization.modes import WeightedFit
from .constants import CONSTANTS
from .faults import (
    compute_dependence_penalty,
    compute_fault_densities,
    compute_fault_prior,
    compute_share_penalty,
)
from .observations import SUMMARY_ROW_COUNT, Observations, compute_quantile, standardize_robustly

_MAX_FAULT_COUNT = 6  # covariates with a fault component; the tails cover the others
_OVERFLOW_U = 1e3  # u of a row whose predictor overflows
_POSITIVE_PARAMETER_PREFIXES = ("rate", "scale", "concentration", "df")


class Covariates(NamedTuple):
    """`bounded_u` has a row for each covariate u: 3 tanh(u / 3), so that far values set no slope.

    `leverage` and `fault_log_density` have a row for each fault component: how far out each observation's
    covariate lies, and the observation's log-density if that covariate has no effect.
    `presence_log_odds` is each fault's prior log-odds of being present. `indices` are those in θ of the
    covariates' coefficients.
    """

    bounded_u: np.ndarray
    leverage: np.ndarray
    fault_log_density: np.ndarray
    presence_log_odds: np.ndarray
    indices: np.ndarray


def bound_covariate(u: np.ndarray | float) -> np.ndarray:
    return 3 * np.tanh(u / 3)


def make_empty_covariates(size: int) -> Covariates:
    empty = np.zeros((0, size))
    return Covariates(empty, empty, empty, np.zeros(0), np.zeros(0, int))


def _get_link(name: str) -> Callable | None:
    return (
        np.log
        if name.startswith(_POSITIVE_PARAMETER_PREFIXES)
        else special.logit
        if name == "probs"
        else None
    )


def _stack_predictors(parameters: SiteParameters, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The unconstrained parameters that vary by observation, and whether each went through a link.

    The first has the axes (θ, predictor, observation).
    """
    columns, has_link = [], []
    for name, values in parameters.arrays.items():
        if values.shape[1] == size > 1:
            link = _get_link(name)
            columns.append((link(values) if link else values).reshape(*values.shape[:2], -1).mT)
            has_link += [bool(link)] * columns[-1].shape[1]
    predictors = np.concatenate(columns, 1) if columns else np.zeros((2, 1, size))
    return predictors, np.array(has_link or [False])


def _measure_u(
    model_data: ModelData, weights: np.ndarray, thetas: np.ndarray, step: np.ndarray
) -> np.ndarray:
    """For each row of `step`, the standardised change in the predictor that it moves most."""
    evaluation = Likelihood(model_data).evaluate(
        np.r_[thetas + step, thetas - step], as_default_float(0).dtype
    )
    u, weights = np.zeros((len(step), len(weights)), np.float32), as_default_float(weights)
    for (site, site_slice), parameters in zip(
        model_data.layout.slices, evaluation.sites, strict=True
    ):
        predictors, has_link = _stack_predictors(parameters, site.size)
        up, down = np.split(predictors, 2)
        change = up - down
        size = np.abs(change)
        chosen = (
            np.arange(len(up)),
            (np.where(size < np.inf, size, 0) @ weights[site_slice]).argmax(1),
        )
        change, size = change[chosen], np.abs(up[chosen])
        size[~(size < np.inf)] = 0
        # A predictor near zero is a difference of terms of the typical size.
        size += compute_quantile(size, weights[site_slice], 0.75) + has_link[chosen[1], None]
        rounding = size * 16 * np.finfo(as_default_float(0).dtype).eps
        first = standardize_robustly(change, weights[site_slice], rounding)[0]
        central = weights[site_slice] * (np.abs(first) < CONSTANTS.inlier_cutoff)
        own = standardize_robustly(change, central, rounding)[0]
        # A predictor that overflows has a far value in some covariate, which may be any of them.
        is_finite = np.isfinite(own)
        u[:, site_slice] = np.where(
            is_finite, own, _OVERFLOW_U * (is_finite & (own != 0)).any(1, keepdims=True)
        )
    return u * (weights > 0)


def _measure_all_u(
    model_data: ModelData, weights: np.ndarray, approximation: GaussianApproximation
) -> np.ndarray:
    """A row of u for each element of θ, at the approximation's center with that element at zero."""
    steps = np.diag(approximation.conditional_sd) * np.sqrt(model_data.n) / 8
    thetas = np.where(steps != 0, 0, approximation.center)
    count = min(model_data.d * len(weights) // 2**17 + 1, model_data.d)
    chunks = np.array_split(np.arange(model_data.d), count)
    parts = [_measure_u(model_data, weights, thetas[rows], steps[rows]) for rows in chunks]
    return np.concatenate(parts, dtype=np.float32)


def _compute_leverage(u: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """|u| in each of `columns`, or its residual given the other columns if that is larger."""
    central = weights * (np.abs(u).max(0) < CONSTANTS.inlier_cutoff)
    central = central if central.sum() > 5 * len(u) else weights
    rows = np.flatnonzero(central)[:: len(weights) // (SUMMARY_ROW_COUNT + 20 * len(u)) + 1]
    centered = u[:, rows] - np.average(u[:, rows], 1, central[rows])[:, None]
    covariance = centered * central[rows] @ centered.T / central[rows].sum()
    # The ridge keeps a column that the others determine, such as a square, from seeming outlying.
    precision = np.linalg.inv(covariance + 0.1 * np.eye(len(u)))[columns]
    conditional = standardize_robustly(precision.astype(np.float32) @ u, central)[0]
    is_own = np.abs(u[columns]) > np.abs(u).max(0) / 2
    return abs(u[columns]).clip(abs(conditional) * is_own) * (weights > 0)


@np.errstate(all="ignore")
def measure_covariates(
    model_data: ModelData, observations: Observations, reference: WeightedFit
) -> Covariates:
    """In a generalised linear model, the predictor's derivative in θ_j is covariate j.

    It is taken at the `reference` fit with θ_j = 0, where a far value saturates no link.
    """
    weights = observations.weights
    if not model_data.layout.has_covariates:
        return make_empty_covariates(len(weights))
    u = _measure_all_u(model_data, weights, reference.approximation)
    indices = np.flatnonzero(u.any(1))
    u, size = u[indices], np.abs(u[indices]).max(1, initial=0)
    bounded = bound_covariate(u)
    # Beyond the largest of so many Normal values, a covariate may be at fault.
    is_outlying = size > np.sqrt(2 * np.log(weights.sum() * max(len(u), 1))) + 0.25
    if not (columns := np.argsort(-size)[: min(is_outlying.sum(), _MAX_FAULT_COUNT)]).size:
        return make_empty_covariates(len(weights))._replace(bounded_u=bounded, indices=indices)
    leverage = _compute_leverage(u, columns, weights).astype(float)
    is_joint = np.sum(np.abs(u[columns]) > CONSTANTS.tail_start, 0) > 1
    fault_log_density = compute_fault_densities(
        model_data, observations, reference, indices[columns], is_joint
    )
    others, far = np.delete(u, columns, 0), u[columns]
    penalties = [compute_dependence_penalty(own, others, weights) for own in far]
    if max(penalties) > 1:
        # Under a nonlinear link, a far covariate shows in the other derivatives unless it has no effect.
        center = np.where(
            np.isin(np.arange(model_data.d), indices[columns]), 0, reference.approximation.center
        )
        others = _measure_all_u(model_data, weights, reference.approximation.move_to(center))
        others = others[np.delete(indices, columns)]
        penalties = [compute_dependence_penalty(own, others, weights) for own in far]
    priors = [
        compute_fault_prior(own, weights) - compute_share_penalty(own, weights, model_data.d)
        for own in far
    ]
    presence_log_odds = np.subtract(priors, penalties)
    return Covariates(bounded, leverage, fault_log_density, presence_log_odds, indices)
