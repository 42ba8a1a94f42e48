"""Chains on a prepared target: their starts, their warm-up and their draws."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..contamination.result import PilotKind
from ..errors import ModelError
from ..mcmc.adaptation import adapt_step_size, run_windowed_adaptation
from ..mcmc.chains import ChainState, Draws, init_chains, run_chains
from ..mcmc.transitions import Algorithm, Sampler
from ..numerics.compilation import limit_blas_threads
from ..numerics.progress import Progress, ignore_progress
from ..settings import DEFAULT_TARGET_ACCEPT
from ..supremum.gap import UNMEASURED_GAP
from ..supremum.prepared import PreparedTarget
from ..supremum.refinement import close_gap, measure_gap
from ..target import compute_log_density
from .modes import Mode, find_modes

_MAX_DIVERGENCE_RATE = 0.004
_RESTART_WARMUP = 150  # draws after the target or the acceptance rate has changed


def choose_sampler(
    prepared: PreparedTarget, name: str = "auto", max_tree_depth: int | tuple[int, int] = 10
) -> Sampler:
    """`name` is the user's: "auto", "nuts" or "slice"."""
    if name == Algorithm.NUTS and not prepared.is_smooth:
        names = [site.name for site in prepared.model_data.layout.sites]
        raise ModelError(
            f"NUTS cannot sample sites {names}: their support moves with the parameters, or their "
            "density has no usable gradient. Use sampler='slice', or RhoSlice."
        )
    uses_nuts = prepared.is_smooth and name != Algorithm.SLICE
    return Sampler(Algorithm.NUTS if uses_nuts else Algorithm.SLICE, max_tree_depth)


def get_min_log_density(prepared: PreparedTarget) -> float:
    """The log-density below which a chain may start where Ψ is flat."""
    return (
        compute_log_density(prepared.target, prepared.approximation.center)
        - 10
        - 2 * prepared.model_data.d
    )


def draw_initial_points(
    prepared: PreparedTarget,
    rng: np.random.Generator,
    chain_count: int,
    initial_points: np.ndarray | None = None,
) -> np.ndarray:
    """Points that are overdispersed for R-hat's sake, but not so far out that Ψ is flat.

    `initial_points` are used in turn, each moved toward the center only as far as that takes.
    """
    approximation, sd_multiple = (
        prepared.approximation,
        1.5 if prepared.model_data.d <= 20 and prepared.pilot.kind is PilotKind.MODE else 1.0,
    )
    if initial_points is None and prepared.is_nearly_gaussian:
        return approximation.draw_points(rng, chain_count, sd_multiple)
    min_log_density = get_min_log_density(prepared)
    points = (
        approximation.draw_points(rng, chain_count, sd_multiple)
        if initial_points is None
        else initial_points[np.arange(chain_count) % len(initial_points)]
    )
    for point in points:
        for _ in range(30):
            if compute_log_density(prepared.target, point) > min_log_density:
                break
            point += (approximation.center - point) / 2
    return points


def _get_default_warmup(prepared: PreparedTarget) -> int:
    """For a posterior that is not nearly Normal."""
    kind, d = prepared.pilot.kind, prepared.model_data.d
    # The pilot's chains have adapted already.
    if prepared.rho and kind is PilotKind.NO_REGULAR_MODE:
        return int(np.clip(4 * d, 120, 500))
    near_normal = kind is PilotKind.MODE and prepared.laplace_error < 2 + d / 20
    return 200 if near_normal or prepared.target.has_parameter_dependent_competitor else 500


def run_warmup(
    prepared: PreparedTarget,
    chains: ChainState,
    draw_count: int | None,
    rng: np.random.Generator,
    progress: Progress,
) -> ChainState:
    """Tune the chains. The default `draw_count` grows with the target's distance from a Normal."""
    target = prepared.target
    if chains.sampler.algorithm is Algorithm.HMC:
        if prepared.is_nearly_gaussian and draw_count != 0:
            chains, draws = run_chains(chains, target, draw_count or 30, rng, progress)
            if draws.stats.acceptance_rate.mean() > 0.8:
                return chains
        chains = chains.switch_to_nuts()
    if prepared.is_nearly_gaussian and chains.sampler.algorithm is Algorithm.NUTS:
        return adapt_step_size(
            chains, target, 100 if draw_count is None else draw_count, rng, progress
        )
    if target.has_parameter_dependent_competitor:  # Ψ has a kink wherever the best start changes
        chains = chains._replace(target_accept=max(chains.target_accept, 0.92))
    draw_count = _get_default_warmup(prepared) if draw_count is None else draw_count
    return run_windowed_adaptation(chains, target, draw_count, rng, progress)


def _run_thinned(
    prepared: PreparedTarget,
    chains: ChainState,
    draw_count: int,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[ChainState, Draws]:
    """Group scales mix slowly. Where a transition costs less than its share of the pilot, take two."""
    mixes_slowly = prepared.rho is not None and prepared.pilot.kind is PilotKind.NO_REGULAR_MODE
    thin = 2 if mixes_slowly and chains.transition_cost < 1e4 else 1
    return run_chains(chains, prepared.target, draw_count, rng, progress, thin=thin)


class _ChainRun(NamedTuple):
    """Chains, with their latest `draws` if they have made any."""

    chains: ChainState
    draws: Draws | None


def draw_samples(
    prepared: PreparedTarget,
    chains: ChainState,
    draw_count: int,
    rng: np.random.Generator,
    search_rng: np.random.Generator,
    progress: Progress,
) -> tuple[PreparedTarget, ChainState, Draws]:
    """Draw until the gap is small at the draws themselves and NUTS rarely diverges."""

    def draw(prepared: PreparedTarget, last: _ChainRun) -> tuple[np.ndarray, _ChainRun]:
        chains, needs_warmup = last.chains, last.draws is not None
        while True:
            if needs_warmup and chains.sampler.algorithm is not Algorithm.HMC:
                chains = run_windowed_adaptation(
                    chains, prepared.target, _RESTART_WARMUP, rng, progress
                )
            chains, draws = _run_thinned(prepared, chains, draw_count, rng, progress)
            if draws.divergence_rate <= _MAX_DIVERGENCE_RATE or chains.target_accept >= 0.95:
                return draws.flat_theta, _ChainRun(chains, draws)
            # Draw again, with shorter steps.
            chains, needs_warmup = chains.switch_to_nuts()._replace(target_accept=0.97), True

    prepared, (chains, draws) = close_gap(prepared, draw, _ChainRun(chains, None), 8, search_rng)
    assert draws is not None
    return replace(prepared, approximation=chains.approximation), chains, draws


class TunedTarget(NamedTuple):
    """A target whose gap is closed, with adapted `chains`, and its `modes`.

    `thetas` are a few draws of it.
    """

    prepared: PreparedTarget
    chains: ChainState
    modes: list[Mode]
    thetas: np.ndarray


@limit_blas_threads
def tune_target(
    prepared: PreparedTarget,
    sampler: Sampler,
    rng: np.random.Generator,
    target_accept: float = DEFAULT_TARGET_ACCEPT,
) -> TunedTarget:
    """Make a target ready for another sampler, which cannot change it."""
    prepared, modes = find_modes(prepared, sampler, rng)
    points = draw_initial_points(prepared, rng, 4)
    chains = init_chains(sampler, prepared.approximation, points, target_accept)
    if prepared.is_nearly_gaussian and sampler.algorithm is Algorithm.NUTS:
        thetas = prepared.approximation.draw_points(rng, 128)
        prepared = (
            measure_gap(prepared, thetas, rng) if prepared.gap is UNMEASURED_GAP else prepared
        )
        return TunedTarget(prepared, chains, modes, thetas[:32])
    chains = run_warmup(prepared, chains, None, rng, ignore_progress)
    prepared, chains, draws = draw_samples(prepared, chains, 100, rng, rng, ignore_progress)
    return TunedTarget(prepared, chains, modes, draws.flat_theta[::8])
