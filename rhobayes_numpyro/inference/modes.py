"""The modes of a prepared target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from ..contamination.result import PilotKind
from ..mcmc.adaptation import run_adaptation_window
from ..mcmc.chains import init_chains
from ..mcmc.transitions import Sampler
from ..numerics.gaussian import GaussianApproximation, is_new_mode, select_distinct_modes
from ..numerics.progress import Progress, ignore_progress
from ..numerics.solvers import SolverStatus
from ..settings import Background
from ..supremum.candidates import CompetitorMethod
from ..supremum.competitor_search import fit_affine_competitor
from ..supremum.minimax import find_minimax_mode
from ..supremum.prepared import PreparedTarget, replace_own_candidates, select_other_modes
from ..supremum.refinement import close_gap, close_gap_at_approximation, measure_gap
from ..target import compute_log_density

_MODE_MARGIN = 1.6  # widens an approximation that rests on few draws


class Mode(NamedTuple):
    approximation: GaussianApproximation
    log_mass: float


def _find_modes_by_optimization(prepared: PreparedTarget) -> list[Mode]:
    """With a background, the objective is close to the log-posterior and has its modes."""
    objective, first_approximation, modes = prepared.objective, prepared.approximation, list[Mode]()
    assert objective is not None
    for start in (first_approximation.center, *prepared.other_modes):
        center, _, status = objective.maximize(first_approximation.move_to(start), 40)
        if modes and status is SolverStatus.INVALID_START:
            continue
        log_density = compute_log_density(prepared.target, center)
        if not modes:
            modes.append(Mode(first_approximation, log_density + first_approximation.log_volume))
            continue
        is_negligible = not log_density + first_approximation.log_volume > modes[0].log_mass - 15
        if is_negligible or not is_new_mode(center, (m.approximation for m in modes), _MODE_MARGIN):
            continue
        approximation, is_proper = objective.fit_laplace(first_approximation.move_to(center))
        if is_proper and not prepared.is_degenerate_fit(objective.compute_pointwise(center)):
            modes.append(Mode(approximation, log_density + approximation.log_volume))
    return modes


def _find_modes_by_sampling(
    prepared: PreparedTarget,
    other_modes: Sequence[np.ndarray],
    sampler: Sampler,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[PreparedTarget, list[Mode]]:
    """Without a background, the best competitor moves with t, and only a sampler sees the target."""

    def run_windows(prepared: PreparedTarget, runs: list) -> tuple[np.ndarray, list]:
        results = []
        for chains, _ in runs:
            chains = run_adaptation_window(chains, prepared.target, 20, rng, progress)[0]
            results.append(run_adaptation_window(chains, prepared.target, 40, rng, progress))
        thetas = np.concatenate([draws.theta[:, 20:] for _, draws in results])
        # The gap is expensive on large data, and is measured in full at the final draws.
        stride = 10 if prepared.model_data.n >= 10_000 else 1
        return thetas.reshape(-1, prepared.model_data.d)[::stride], results

    starts = [prepared.approximation, *map(prepared.approximation.move_to, other_modes)]
    runs: list = [
        (init_chains(sampler, start, start.draw_points(rng, 2, 0.1)), None) for start in starts
    ]
    prepared, runs = close_gap(prepared, run_windows, runs, 8, rng)
    # Chains that have separated, or are not yet stationary, have a wide approximation of no mode.
    converged = [run for run in runs if split_gelman_rubin(run[1].z[:, 10:]).max() < 3]
    modes = [
        Mode(
            chains.approximation, draws.log_density[:, 20:].mean() + chains.approximation.log_volume
        )
        for chains, draws in converged or runs
    ]
    modes.sort(key=lambda mode: -mode.log_mass)
    indices = select_distinct_modes([mode.approximation for mode in modes], _MODE_MARGIN)
    return prepared, [modes[index] for index in indices]


def _may_be_far_from_pilot(prepared: PreparedTarget) -> bool:
    """Whether the posterior may be too narrow and far from the pilot for chains to reach it."""
    rho, is_large = prepared.candidates.rho, prepared.model_data.n >= 1000
    if rho.background_kind is Background.AUTO or rho.grid or len(prepared.candidate_sets) > 1:
        return False
    return prepared.pilot.kind is PilotKind.MODE and is_large


def _move_to_minimax_mode(
    prepared: PreparedTarget, rng: np.random.Generator
) -> tuple[PreparedTarget, tuple[np.ndarray, ...]]:
    """Center the approximation on the highest mode that the pilot's fits lead to; list the next best."""
    starts = prepared.approximation.center, *prepared.other_modes[:3]
    centers = np.array([find_minimax_mode(prepared.candidates, start) for start in starts])
    prepared = measure_gap(prepared, centers, rng)
    values = [
        compute_log_density(prepared.target, theta) for theta in centers
    ] - prepared.gap.values
    best, *rest = (centers[i] for i in np.argsort(-values) if not values[i] < values.max() - 30)
    prepared = replace(prepared, approximation=prepared.approximation.move_to(best))
    if prepared.method is CompetitorMethod.CANDIDATES:
        candidates = fit_affine_competitor(prepared.candidates, prepared.approximation)
        prepared = replace_own_candidates(prepared, candidates)
    return prepared, select_other_modes(prepared.approximation, rest)


def find_modes(
    prepared: PreparedTarget,
    sampler: Sampler,
    rng: np.random.Generator,
    progress: Progress = ignore_progress,
) -> tuple[PreparedTarget, list[Mode]]:
    """Close the gap and center the approximation on the mode of largest mass, which is listed first."""
    rho = prepared.rho
    if rho is None or prepared.pilot.kind is PilotKind.NO_REGULAR_MODE:
        return prepared, []
    other_modes = prepared.other_modes[:3]
    if is_far_from_pilot := _may_be_far_from_pilot(prepared):
        prepared, other_modes = _move_to_minimax_mode(prepared, rng)
    if prepared.is_smooth:
        prepared = close_gap_at_approximation(prepared, rng)
    if prepared.is_smooth and rho.background_kind is Background.AUTO and rho.grid is None:
        modes = _find_modes_by_optimization(prepared) if other_modes else []
        if not any(mode.log_mass > modes[0].log_mass + 1 for mode in modes):
            return prepared, modes
        modes.sort(key=lambda mode: -mode.log_mass)
    else:
        prepared, modes = _find_modes_by_sampling(prepared, other_modes, sampler, rng, progress)
    approximation, candidates = modes[0].approximation, prepared.candidates
    adjustment = prepared.adjustment._replace(center=approximation.center)
    prepared = replace(prepared, approximation=approximation, adjustment=adjustment)
    # A distant posterior's competitors still start from the inliers' fit.
    candidates = (
        candidates if is_far_from_pilot else replace(candidates, approximation=approximation)
    )
    return replace_own_candidates(prepared, candidates), modes
