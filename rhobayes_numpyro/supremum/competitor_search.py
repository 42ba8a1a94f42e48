"""The search for the best competitor of a given density. It is harder than the one inside Ψ."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from ..competitors.affine import AffineCompetitor
from ..competitors.table import get_table_capacity
from ..contrast import Contrast
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.gaussian import GaussianApproximation, is_new_mode
from ..optimization.derivative_free import (
    compute_pointwise_batch,
    draw_multiscale_points,
    find_boundary_points,
    maximize_score,
)
from ..optimization.objective import Objective
from ..settings import Background
from .candidates import CandidateSet, CompetitorMethod, add_candidates

_sum_contrast = jax.jit(Contrast.sum_contrast)
_START_SPREADS = (0.3, 1, 1, 3, 3, 10)  # in sds; the first 3 × `multistart_level` are used


class BestCompetitor(NamedTuple):
    """A competitor that a search found: its θ, its log-densities, and Ψ(X, t, t')."""

    theta: np.ndarray
    l: np.ndarray
    psi: float


def compute_pointwise(model_data: ModelData, theta: np.ndarray) -> np.ndarray:
    return Objective.for_posterior(model_data, model_data.weights).compute_pointwise(theta)


def _make_objective(candidates: CandidateSet, theta: np.ndarray) -> Objective:
    """What a competitor of θ maximises."""
    l = compute_pointwise(candidates.model_data, theta)
    return Objective.for_competitor(candidates.model_data, candidates.contrast, l)


def _find_outlier_start(
    candidates: CandidateSet, theta: np.ndarray, objective: Objective
) -> np.ndarray:
    """A start just far enough from θ, toward its outliers, to have the higher density at them all."""
    model_data, approximation = candidates.model_data, candidates.approximation
    l = objective.compute_pointwise(theta)
    deficit = np.median(l[model_data.is_active]) - l
    weights = np.where((deficit > 6) & (deficit < 1e30), model_data.weights / deficit.clip(6), 0)
    gradient = Objective.for_posterior(model_data, weights, l, prior_weight=0)(theta)[1]
    z = np.nan_to_num(approximation.transform_gradient(gradient))
    step = approximation.transform_step(z / max(np.linalg.norm(z), 1e-30))
    points = theta + np.geomspace(0.03, np.sqrt(model_data.n), 10)[:, None] * step
    return max(points, key=lambda point: np.fmax(objective(point)[0], -np.inf))


def find_local_competitors(
    candidates: CandidateSet, theta: np.ndarray
) -> tuple[Objective, list[np.ndarray]]:
    """The objective against θ, and its local maximisers from the inliers' fit and from θ's outliers."""
    objective, approximation = _make_objective(candidates, theta), candidates.approximation
    starts = approximation.center, _find_outlier_start(candidates, theta, objective)
    return objective, [objective.maximize(approximation.move_to(s), 60).theta for s in starts]


def fit_affine_competitor(
    candidates: CandidateSet, posterior: GaussianApproximation
) -> CandidateSet:
    """Let the local best competitors of the `posterior`'s center move with θ, if they are distinct."""
    (center, factor), approximation = posterior.to_dense(), candidates.approximation
    objective, competitors = find_local_competitors(candidates, center)
    if not is_new_mode(competitors[1], [approximation.move_to(competitors[0])]):
        return candidates
    jacobians = []
    for competitor in competitors:
        start = objective.fit_laplace(approximation.move_to(competitor), 3)[0]
        differences = [
            _make_objective(candidates, center + step).maximize(start).theta
            - _make_objective(candidates, center - step).maximize(start).theta
            for step in factor.T
        ]
        jacobians.append(np.linalg.solve(factor.T, np.array(differences) / 2).T)
    fallback_log_density = candidates.contrast.add_background(
        objective.compute_pointwise(approximation.center), np
    )
    arrays = (
        jax.device_put(as_default_float(v))
        for v in (center, competitors, jacobians, fallback_log_density)
    )
    affine = AffineCompetitor(candidates.model_data.model, *arrays)
    return replace(candidates, method=CompetitorMethod.AFFINE, affine=affine)


def _search_without_gradients(
    candidates: CandidateSet, l: np.ndarray, near: GaussianApproximation, rng: np.random.Generator
) -> BestCompetitor:
    model_data, contrast = candidates.model_data, candidates.contrast
    own_log_density = as_default_float(contrast.add_background(l, np))

    def compute_score(log_prior: np.ndarray, l: np.ndarray) -> np.ndarray:
        return 4 * np.asarray(_sum_contrast(contrast, l, own_log_density), float)

    pool = [draw_multiscale_points(one, rng) for one in (near, candidates.approximation)]
    pool += [*candidates.points, *candidates.other_modes]
    points = maximize_score(model_data, compute_score, np.vstack(pool), rng, 40)[None]
    l_batch = compute_pointwise_batch(model_data, points)
    if not model_data.layout.has_finite_state_space:
        boundary_points, boundary_log_densities = find_boundary_points(
            model_data, candidates.approximation.move_to(points[0]), 4
        )
        points, l_batch = (
            np.r_[points, boundary_points],
            np.r_[l_batch, as_default_float(boundary_log_densities)],
        )
    values = [
        float(_sum_contrast(contrast, log_density, own_log_density)) for log_density in l_batch
    ]
    best = int(np.argmax(values))
    return BestCompetitor(points[best], l_batch[best], values[best])


def find_best_competitor(
    candidates: CandidateSet,
    l: np.ndarray,
    rng: np.random.Generator,
    theta: np.ndarray | None = None,
    multistart_level: int = 0,
) -> BestCompetitor:
    """The best competitor that can be found for the density exp(l).

    `theta` is that density's parameter, if it belongs to this model. A higher `multistart_level`, up to 2,
    adds starts.
    """
    approximation, other_modes, l = candidates.approximation, candidates.other_modes, np.asarray(l)
    near = approximation if theta is None else approximation.move_to(theta)
    if not candidates.is_smooth:
        return _search_without_gradients(candidates, l, near, rng)
    objective = Objective.for_competitor(candidates.model_data, candidates.contrast, l)
    starts = [(approximation.center, *candidates.points)[-1], *other_modes[:multistart_level]]
    if theta is not None and (multistart_level > 1 or candidates.needs_multistart):
        starts.append(theta)
    if theta is not None and candidates.rho.background_kind is not Background.AUTO:
        starts.append(_find_outlier_start(candidates, theta, objective))
    if candidates.needs_multistart:
        starts += [approximation.center, *other_modes]
        starts += [near.center + offset for offset in candidates.offsets[-2:]]
        starts += [
            near.draw_points(rng, 1, spread)[0] for spread in _START_SPREADS[: 3 * multistart_level]
        ]
    results = [objective.maximize(approximation.move_to(start), 60, 0.02) for start in starts]
    best = max(results, key=lambda result: result.value)
    return BestCompetitor(best.theta, objective.compute_pointwise(best.theta), best.value / 4)


def add_initial_candidates(
    candidates: CandidateSet, l: np.ndarray, rng: np.random.Generator
) -> CandidateSet:
    """Add the first automatic candidates, for a pilot whose log-densities are `l`."""
    if candidates.log_densities:
        return candidates
    model_data = candidates.model_data
    points = np.array([*candidates.other_modes, candidates.approximation.center])
    if not candidates.is_smooth:  # candidates at the data, for a support that depends on θ
        count = get_table_capacity(len(l)) // (4 if model_data.d == 1 else 16 * model_data.d)
        edges = find_boundary_points(model_data, candidates.approximation, max(count, 1))
        candidates = add_candidates(candidates, *edges)
        candidates = add_candidates(candidates, points, compute_pointwise_batch(model_data, points))
    elif candidates.needs_multistart:
        candidates = add_candidates(
            candidates, points, [compute_pointwise(model_data, p) for p in points]
        )
    best = find_best_competitor(candidates, l, rng)
    return add_candidates(candidates, [best.theta], [best.l])
