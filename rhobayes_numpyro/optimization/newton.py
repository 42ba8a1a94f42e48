"""Damped Newton steps on many weighted posteriors of one model at once."""

from typing import NamedTuple

import numpy as np

from ..contrast import is_finite_density
from ..numerics.arrays import tree_set, tree_take
from ..numerics.curvature import whiten_factor
from .likelihood import Evaluation, Likelihood
from .modes import MAX_NEWTON_DIMENSION
from .objective import PROBE_STEP

_MIN_WEIGHT = 1e-4  # as a share of the observation's own
_STALE_RATIO = 30  # the change in a variance after which the Hessian is measured again


class NewtonState(NamedTuple):
    """`factor` is a square root of the inverse Hessian, which is measured again if `is_stale`."""

    evaluation: Evaluation
    factor: np.ndarray
    is_stale: np.ndarray


def _measure_gradient_changes(
    likelihood: Likelihood,
    theta: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
) -> np.ndarray:
    """`gradient` less the gradient at `theta` plus `PROBE_STEP` times each of its `steps`."""
    probes = theta[:, None] + PROBE_STEP * steps
    moved = likelihood.compute_gradients(probes.reshape(-1, theta.shape[1]), weights)
    return gradient[:, None] - moved.reshape(probes.shape)


def _rescale_factor(
    likelihood: Likelihood,
    theta: np.ndarray,
    factor: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """`_update_factor` by one scalar, from Hutchinson's estimate of the Hessian's trace."""
    steps = np.random.default_rng(0).choice([-1.0, 1.0], (8, theta.shape[1])) @ factor.mT
    changes = _measure_gradient_changes(likelihood, theta, steps, weights, gradient)
    trace = np.vecdot(changes, steps).mean(1) / PROBE_STEP
    size = np.nan_to_num(np.abs(trace) / theta.shape[1], nan=1e3).clip(1e-3, 1e3)
    return factor / np.sqrt(size)[:, None, None], np.abs(np.log(size)) > np.log(_STALE_RATIO)


def _update_factor(
    likelihood: Likelihood,
    theta: np.ndarray,
    factor: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Whiten by differences of the gradient. Also returns whether the old factor was far off."""
    changes = _measure_gradient_changes(likelihood, theta, factor.mT, weights, gradient)
    factor, values = whiten_factor(factor, changes @ factor / PROBE_STEP)
    return factor, np.abs(np.log(np.abs(values))).max(1) > np.log(_STALE_RATIO)


@np.errstate(all="ignore")
def _update_bfgs(factor: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The self-scaling BFGS update in product form, from the gradient's `change` over a whitened `step`."""
    change = -np.vecmat(change, factor)
    curvature = np.vecdot(step, change)[:, None]
    is_valid = (curvature > 1e-6) & np.isfinite(change).all(1, keepdims=True)
    scale = (curvature / np.vecdot(change, change)[:, None]).clip(1e-2, 4)
    unit = step / np.linalg.norm(step, axis=1, keepdims=True)
    right = unit / np.sqrt(curvature * scale) - change / curvature
    updated = factor + np.matvec(factor, step)[..., None] * right[:, None]
    return np.where(is_valid[..., None], np.sqrt(scale)[..., None] * updated, factor)


def _run_line_search(
    likelihood: Likelihood,
    evaluation: Evaluation,
    factor: np.ndarray,
    weights: np.ndarray,
    whitened: np.ndarray,
) -> tuple[Evaluation, np.ndarray, np.ndarray]:
    """Shorten each step along the `whitened` gradient until it rises; return its gain and its length."""
    norm = np.linalg.norm(whitened, axis=1)
    # A step is trusted up to about the standard deviation of one observation.
    length = (np.sqrt(weights.sum(1) + 1) / (norm + 1e-30)).clip(max=1)
    step, gain, indices = (
        np.matvec(factor, whitened),
        np.zeros(len(norm)),
        np.flatnonzero(norm > 0.03),
    )
    for _ in range(6):
        if not indices.size:
            break
        trial = likelihood.evaluate(
            evaluation.theta[indices] + length[indices, None] * step[indices]
        )
        change = np.where(weights[indices] > 0, trial.l - evaluation.l[indices], 0)
        improvement = (
            trial.log_prior - evaluation.log_prior[indices] + np.vecdot(weights[indices], change)
        )
        # A rise far above the gradient's prediction is rounding error, at extreme parameters.
        is_better = (improvement > 0) & (improvement < 3 * length[indices] * norm[indices] ** 2 + 1)
        evaluation = tree_set(evaluation, indices[is_better], tree_take(trial, is_better))
        gain[indices[is_better]] = improvement[is_better]
        indices = indices[~is_better & (length[indices] * norm[indices] > 0.2)]
        length[indices] /= 4
    return evaluation, gain, length * (gain > 0)


@np.errstate(divide="ignore")
def maximize_newton(
    likelihood: Likelihood,
    state: NewtonState,
    weights: np.ndarray,
    step_count: int = 1,
    tolerance: float = 0.0,
    uses_full_hessian: bool = False,
) -> NewtonState:
    """Step on each posterior until its gain is under `tolerance`, at most `step_count` times.

    A stale Hessian is measured at the start and after a failed step. BFGS updates it otherwise.
    With many parameters only its scale is measured, unless `uses_full_hessian`.
    """
    update = (
        _update_factor
        if uses_full_hessian or likelihood.model_data.d <= MAX_NEWTON_DIMENSION
        else _rescale_factor
    )
    evaluation, factor, is_stale = state.evaluation, state.factor.copy(), state.is_stale.copy()
    # Under a log link, even a tiny weight on a far covariate would hold its coefficient at zero.
    is_used = is_finite_density(evaluation.l) & (weights > _MIN_WEIGHT * likelihood.weights)
    weights, indices = np.where(is_used, weights, 0), np.arange(len(weights))
    step, gradient = np.zeros((2, *evaluation.theta.shape))
    for _ in range(step_count):
        last, gradient = gradient[indices], np.zeros_like(gradient)
        gradient[indices] = likelihood.compute_gradients(
            evaluation.theta[indices], weights[indices]
        )
        if not np.isfinite(gradient).all() and likelihood.model_data.enable_safe_derivatives():
            gradient[indices] = likelihood.compute_gradients(
                evaluation.theta[indices], weights[indices]
            )
        factor[indices] = _update_bfgs(factor[indices], step[indices], gradient[indices] - last)
        for _ in range(3):
            if (stale := indices[is_stale[indices] & ~step[indices].any(1)]).size:
                arguments = (v[stale] for v in (evaluation.theta, factor, weights, gradient))
                factor[stale], is_stale[stale] = update(likelihood, *arguments)
        whitened = np.nan_to_num(np.vecmat(gradient, factor))
        evaluation, gain, length = _run_line_search(
            likelihood, evaluation, factor, weights, whitened
        )
        step, expected = length[:, None] * whitened, np.vecdot(whitened, whitened) / 2
        is_stale |= np.abs(gain - expected) > 0.05 + 0.3 * expected
        if not (indices := np.flatnonzero(np.maximum(gain, expected) > tolerance)).size:
            break
    return NewtonState(evaluation, factor, is_stale)
