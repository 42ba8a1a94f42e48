"""Maximisation without gradients: for moving supports, jumps and finite models."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import numpy as np

from ..contrast import clip_log_density
from ..model.program import Model
from ..model.reader import ModelData, draw_from_prior
from ..numerics.arrays import as_default_float, split_batches
from ..numerics.compilation import jit_program
from ..numerics.gaussian import GaussianApproximation
from ..numerics.solvers import DifferentialEvolution
from .modes import check_densities, compute_prior_approximation

POPULATION_SIZE = 64

BatchObjective = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (log-priors, rows of l) -> values


@jit_program
def _evaluate_batch(model: Model, thetas: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(model.evaluate)(thetas)


def _split_batches(model_data: ModelData, thetas: np.ndarray) -> np.ndarray:
    return split_batches(
        as_default_float(thetas), int(np.clip(2**22 // len(model_data.weights), 1, POPULATION_SIZE))
    )


def compute_scores(model_data: ModelData, score: BatchObjective, thetas: np.ndarray) -> np.ndarray:
    """`score` at each θ; −inf outside the prior's support."""
    parts = []
    for batch in _split_batches(model_data, thetas):
        log_prior, l = jax.device_get(_evaluate_batch(model_data.model, batch))
        with np.errstate(all="ignore"):
            values = score(log_prior.astype(float), l)
        parts.append(np.where((log_prior > -np.inf) & ~np.isnan(values), values, -np.inf))
    return np.concatenate(parts)[: len(thetas)]


def compute_pointwise_batch(model_data: ModelData, thetas: np.ndarray) -> np.ndarray:
    """One row of l for each θ."""
    l_batch = [
        np.asarray(_evaluate_batch(model_data.model, batch)[1])
        for batch in _split_batches(model_data, thetas)
    ]
    return np.concatenate(l_batch)[: len(thetas)]


def enumerate_thetas(model_data: ModelData) -> np.ndarray:
    """Every θ of a finite model."""
    levels = [
        range(p.level_count)
        for p in model_data.layout.parameters
        for _ in range(math.prod(p.shape))
    ]
    return np.array(list(itertools.product(*levels)), float)


def maximize_score(
    model_data: ModelData,
    score: BatchObjective,
    pool: np.ndarray,
    rng: np.random.Generator,
    generations: int = 150,
) -> np.ndarray:
    """The maximiser of `score`: by differential evolution from the best of `pool`, or by listing."""
    if model_data.layout.has_finite_state_space:
        pool = enumerate_thetas(model_data)
        return pool[compute_scores(model_data, score, pool).argmax()]
    population = pool[np.argsort(-compute_scores(model_data, score, pool))[:POPULATION_SIZE]]
    solver = DifferentialEvolution(generations, rng)
    return solver.maximize(functools.partial(compute_scores, model_data, score), population).theta


def draw_multiscale_points(
    approximation: GaussianApproximation, rng: np.random.Generator, count: int = 2 * POPULATION_SIZE
) -> np.ndarray:
    """The approximation's center, and points at a wide range of distances from it."""
    spread = np.geomspace(0.1, 30, count)[:, None] * (np.arange(count) > 0)[:, None]
    return approximation.to_theta(spread * rng.standard_normal((count, len(approximation.center))))


def find_boundary_points(
    model_data: ModelData, approximation: GaussianApproximation, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Points at which an observation lies on the edge of the support, and their rows of l.

    They are the `max_count` nearest to the approximation's center along each coordinate, each way,
    and are found by bisection. Where the density rises without bound toward the edge, its limit
    +inf is used.
    """
    base = as_default_float(approximation.center)
    at_base = compute_pointwise_batch(model_data, base[None])[0] > -np.inf
    brackets, row_indices = [], []
    for step in np.concatenate([np.diag(approximation.sd), -np.diag(approximation.sd)]):
        probes = base + np.geomspace(0.25, 1e6, 32)[:, None] * step
        l_batch = compute_pointwise_batch(model_data, probes)
        crossed = ((l_batch > -np.inf) != at_base) & model_data.is_active & ~np.isnan(l_batch)
        first_crossing = np.where(crossed.any(0), crossed.argmax(0), len(probes))
        for i in (
            i for i in np.argsort(first_crossing)[:max_count] if first_crossing[i] < len(probes)
        ):
            ends = (
                (base, probes[first_crossing[i]])
                if at_base[i]
                else (probes[first_crossing[i]], base)
            )
            brackets.append(ends)
            row_indices.append(i)
    if not row_indices:
        return np.empty((0, model_data.d)), np.empty((0, len(at_base)))
    (inside, outside), pairs = (
        as_default_float(brackets).swapaxes(0, 1),
        (np.arange(len(row_indices)), row_indices),
    )
    inward = np.sign(inside - outside)
    for _ in range(np.finfo(base.dtype).nmant + 16):
        middle = (inside + outside) / 2
        within = (compute_pointwise_batch(model_data, middle)[pairs] > -np.inf)[:, None]
        inside, outside = np.where(within, middle, inside), np.where(within, outside, middle)
    l_batch = compute_pointwise_batch(model_data, inside)
    back = np.maximum(1e-2 * approximation.sd, 64 * np.spacing(np.abs(inside)))
    rise = clip_log_density(l_batch[pairs], np) - clip_log_density(
        compute_pointwise_batch(model_data, inside + inward * back)[pairs], np
    )
    l_batch[pairs] = np.where((rise > 0.1) & (rise < 1e4), np.inf, l_batch[pairs])
    return inside.astype(float), l_batch


def measure_widths(
    model_data: ModelData, score: BatchObjective, theta: np.ndarray
) -> GaussianApproximation:
    """Half the distance, along each axis, at which the score has first fallen by 2 on both sides."""
    distances = np.geomspace(1e-9, 1, 32) * np.sqrt(model_data.n)
    top, widths = compute_scores(model_data, score, theta[None])[0], []
    for step in np.diag(compute_prior_approximation(model_data).factor):
        values = compute_scores(
            model_data, score, theta + np.r_[distances, -distances][:, None] * step
        )
        has_dropped = values.reshape(2, -1).max(0) < top - 2
        widths.append(distances[has_dropped.argmax() if has_dropped.any() else -1] * step.sum() / 2)
    return GaussianApproximation(
        theta, np.maximum(widths, 4 * np.spacing(np.abs(as_default_float(theta))))
    )


def draw_initial_pool(model_data: ModelData, rng: np.random.Generator) -> np.ndarray:
    draws = draw_from_prior(model_data, rng, 8)
    check_densities(
        model_data, compute_pointwise_batch(model_data, draws[: max(64, 2**22 // model_data.n)])
    )
    return draws


def approximate_bayes_posterior(
    model_data: ModelData, rng: np.random.Generator
) -> GaussianApproximation:
    """A start for ordinary Bayes, under which no observation may have zero density."""

    def compute_score(log_prior: np.ndarray, l: np.ndarray) -> np.ndarray:
        return log_prior + clip_log_density(l, np).clip(-1e6, 10).astype(float) @ model_data.weights

    theta = maximize_score(model_data, compute_score, draw_initial_pool(model_data, rng), rng)
    return measure_widths(model_data, compute_score, theta)
