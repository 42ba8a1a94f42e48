"""Tests for whether a model has usable gradients."""

import numpy as np

from ..contrast import clip_log_density
from ..model.reader import ModelData
from .modes import compute_prior_approximation
from .objective import Objective


def has_no_gradient(model_data: ModelData) -> bool:
    """Whether the likelihood cannot be differentiated, or moves with a parameter only by jumps."""
    draws = model_data.prior_draws[:6]
    center = compute_prior_approximation(model_data).center
    objective = Objective.for_posterior(model_data, model_data.weights, prior_weight=0)
    try:
        flat = objective(center)[1] == 0
    except (ValueError, NotImplementedError):  # a callback or a while loop
        return True
    for theta in draws:
        if flat.any():
            flat &= objective(theta)[1] == 0
    if not flat.any() or model_data.d > 30:
        return False
    moved = [objective.compute_pointwise(np.where(flat, theta, center)) for theta in draws]
    return any(not np.array_equal(l, moved[0], equal_nan=True) for l in moved)


def _has_abrupt_drop(
    objective: Objective, index: int, inside: np.ndarray, outside: np.ndarray, threshold: float
) -> bool:
    """Whether the log-density at `index` stays above `threshold` up to where it becomes −inf."""
    for _ in range(30):
        middle = (inside + outside) / 2
        if not (l := objective.compute_pointwise(middle)[index]) > -np.inf:
            outside = middle
        elif l < threshold:
            return False
        else:
            inside = middle
    return True


def has_hidden_boundary(model_data: ModelData) -> bool:
    """Whether a density drops from a usual value to zero, at an edge that its support hides.

    An underflow mostly fades away first, so the majority of several paths decides.
    """
    objective, draws = (
        Objective.for_posterior(model_data, model_data.weights),
        model_data.prior_draws[:12],
    )
    l_batch = np.array([objective.compute_pointwise(theta) for theta in draws]).reshape(
        -1, len(model_data.weights)
    )
    if not np.isneginf(l_batch).any():
        return False
    log_densities = clip_log_density(l_batch, np)
    best = log_densities.max(0)
    paths = np.argwhere(np.isneginf(l_batch) & (best > -60) & model_data.is_active)
    drops = [
        _has_abrupt_drop(
            objective, i, draws[log_densities[:, i].argmax()], draws[draw], float(best[i]) - 8
        )
        for draw, i in paths[:: len(paths) // 7 + 1]
    ]
    return sum(drops) > len(drops) / 2


def is_nonsmooth(model_data: ModelData) -> bool:
    return (
        model_data.has_parameter_dependent_support
        or model_data.layout.has_finite_state_space
        or has_no_gradient(model_data)
        or has_hidden_boundary(model_data)
    )
