"""A fault in a covariate: its prior odds of being present, and the response's density under it."""

import numpy as np

from ..model.reader import ModelData
from ..numerics.gaussian import GaussianApproximation
from ..optimization.modes import WeightedFit
from ..optimization.objective import Objective
from .constants import CONSTANTS
from .observations import SUMMARY_ROW_COUNT, Observations, compute_quantile

_MAX_PREDICTOR_COUNT = 4  # of the size of one covariate, among the others and their sizes


def _fit_johnson_density(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The log-density at `values` of the Johnson distribution that best fits these `counts` of them.

    That is a shifted log-Normal, or a symmetric one whose inverse sinh is Normal.
    """
    values, scales = values * np.copysign(1, counts @ values), np.geomspace(0.03, 30, 10)[:, None]
    logs = np.log(values - values[counts > 0].min() + scales)
    logs[np.isnan(logs)] = -1e3
    normal = np.r_[logs, np.arcsinh(values / scales)]
    log_jacobian = -np.r_[logs, np.log(np.hypot(values, scales))]
    mean = np.average(normal, 1, counts)[:, None]
    sd = np.average((normal - mean) ** 2, 1, counts)[:, None].clip(1e-6) ** 0.5
    log_densities = log_jacobian - ((normal - mean) / sd) ** 2 / 2 - np.log(sd * np.sqrt(2 * np.pi))
    return log_densities[np.argmax(log_densities @ counts)]


def _fit_with_errors(
    values: np.ndarray, counts: np.ndarray, error_counts: np.ndarray, errors: np.ndarray
) -> float:
    """The log-likelihood after a few EM steps from `error_counts`, whose log-density is `errors`."""
    for _ in range(3):
        share = np.clip(error_counts.sum() / counts.sum(), 1e-9, 0.5)
        bulk = np.log1p(-share) + _fit_johnson_density(values, counts - error_counts)
        total = np.logaddexp(bulk, np.log(share) + errors)
        error_counts = counts * (1 - np.exp(bulk - total).round(4))
    return float(counts @ total)


def compute_fault_prior(u: np.ndarray, weights: np.ndarray) -> float:
    """The log-odds that a covariate has a Johnson distribution with errors, and not without.

    They are bounded, because no shape settles whether the far values are wrong.
    """
    counts, edges = np.histogram(np.arcsinh(u.astype(float)), 256, weights=weights)
    values, counts = np.sinh((edges[1:] + edges[:-1]) / 2)[counts > 0], counts[counts > 0]
    log_odds = -np.inf
    for limit in CONSTANTS.tail_start * 3.0 ** np.arange(3):
        if (far := counts * (np.abs(values) > limit)).any():
            # The errors are Normal about zero, as in another unit, or Cauchy about their own median.
            center, sd = (
                compute_quantile(values, far, 0.5),
                np.sqrt(far @ values**2 / far.sum()) / 1.15,
            )
            spread = compute_quantile(np.abs(values - center), far, 0.5).clip(np.abs(center) / 8)
            scaled = -((values / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))
            for errors in (scaled, np.log(spread / np.pi / ((values - center) ** 2 + spread**2))):
                log_odds = max(log_odds, _fit_with_errors(values, counts, far, errors))
    log_odds -= counts @ _fit_johnson_density(values, counts) + np.log(counts.sum())
    return float(np.clip(log_odds, *CONSTANTS.fault_presence_bounds))


def compute_share_penalty(u: np.ndarray, weights: np.ndarray, dimension: int) -> float:
    """What a large share of far `u` takes from the log-odds of a fault.

    Errors are a minority. And the fault's density is fitted to the far rows, which has an Occam
    factor in each other parameter.
    """
    share = np.average(np.abs(u) > CONSTANTS.tail_start, weights=weights)
    excess = max(share - CONSTANTS.fault_share[0], 0) / CONSTANTS.fault_share[1]
    return float(excess**2 / 2 + (dimension - 1) / 2 * (share - np.log1p(-share)))


def _rank_centered(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of `values`, its weighted mid-distribution function less one half."""
    ranks = np.empty(values.shape)
    for own, row in zip(ranks, values, strict=True):
        inverse = np.unique(row, return_inverse=True)[1]
        shares = np.bincount(inverse, weights) / weights.sum()
        own[:] = (shares.cumsum() - shares / 2 - 0.5)[inverse]
    return ranks


def compute_dependence_penalty(u: np.ndarray, others: np.ndarray, weights: np.ndarray) -> float:
    """What it takes from those log-odds that the `others` predict the far `u`.

    They can predict a power or a basis function, and cannot predict errors.
    """
    rows = np.flatnonzero(weights)[:: len(weights) // SUMMARY_ROW_COUNT + 1]
    weights, size = weights[rows], np.abs(u[rows])
    target = _rank_centered(size[None], weights)[0]
    features = _rank_centered(np.r_[others[:, rows], np.abs(others[:, rows])], weights)
    features = features[np.argsort(-np.abs(features @ (weights * target)))[:_MAX_PREDICTOR_COUNT]]
    root = np.sqrt(weights)
    residuals = target - np.linalg.lstsq((features * root).T, target * root)[0] @ features
    far = weights * (size > CONSTANTS.tail_start)
    # One prior row keeps the ratio near 1 if the far rows are few.
    return float(3 * np.log((target**2 @ far + 0.1) / (residuals**2 @ far + 0.1)))


def _refit_with_zero_coefficients(
    model_data: ModelData, reference: WeightedFit, indices: np.ndarray, is_used: np.ndarray
) -> np.ndarray:
    """The log-densities of the `reference` fit, made again on some rows with θ[indices] = 0."""
    center, factor = reference.approximation.to_dense()
    inverse = np.linalg.pinv(factor[indices])
    constrained_factor = factor - factor @ inverse @ factor[indices]
    constrained_factor[indices] = 0
    objective = Objective.for_posterior(model_data, reference.weights * is_used, reference.l)
    starts = center - factor @ inverse @ center[indices], center.copy()
    for start in starts:
        start[indices] = 0
    start = max(starts, key=lambda start: np.fmax(objective(start)[0], -np.inf))
    return np.fmax(
        objective.compute_pointwise(
            objective.maximize(GaussianApproximation(start, constrained_factor), 12, 0.3).theta
        ),
        -np.inf,
    )


def compute_fault_densities(
    model_data: ModelData,
    observations: Observations,
    reference: WeightedFit,
    indices: np.ndarray,
    is_joint: np.ndarray,
) -> np.ndarray:
    """For each of the coefficients θ[indices], every row's log-density without its covariate.

    `is_joint` marks the rows that are far in several of those covariates.
    """
    weights = observations.weights
    # The other covariates would fit a good row that is far in them too.
    fault_log_density = np.array(
        [
            _refit_with_zero_coefficients(model_data, reference, j, ~is_joint)
            for j in indices[:, None]
        ]
    )
    if is_joint.any():  # none, half or all of those rows are wrong in every covariate
        joint = _refit_with_zero_coefficients(model_data, reference, indices, weights > 0)
        single, joint = np.broadcast_arrays(fault_log_density[:, is_joint], joint[is_joint])
        options = np.array([single, np.logaddexp(single, joint) - np.log(2), joint])
        best = np.argmax(options.clip(-1e3) @ weights[is_joint], 0)
        fault_log_density[:, is_joint] = options[best, np.arange(len(indices))]
    # The share of the rows whose response is wrong too.
    share = CONSTANTS.absent_expected_count / weights.sum()
    return np.logaddexp(
        fault_log_density + np.log1p(-share), observations.log_marginal + np.log(share)
    )
