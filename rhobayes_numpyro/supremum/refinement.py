"""The loop that measures the gap at draws of a target, and refines its competitors until it closes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..optimization.modes import MAX_SMALL_DIMENSION
from ..settings import Background
from .candidates import (
    CandidateSet,
    CompetitorMethod,
    add_candidates,
    compute_mean_log_density,
    set_gaussian_posterior_competitor,
    set_posterior_competitor,
)
from .gap import compute_posterior_gap, compute_supremum_gap
from .prepared import PreparedTarget, replace_candidate_sets, replace_own_candidates

# From this many rows for each parameter, the gap is nearly constant across the posterior.
_CONSTANT_GAP_ROW_COUNT = 300


def make_search_rng() -> np.random.Generator:
    """The search has a seed of its own, so that it starts alike under every seed of a sampler."""
    return np.random.default_rng(3)


def _has_constant_gap(prepared: PreparedTarget) -> bool:
    return prepared.model_data.n >= _CONSTANT_GAP_ROW_COUNT * prepared.model_data.d


def measure_gap(
    prepared: PreparedTarget, thetas: np.ndarray, rng: np.random.Generator
) -> PreparedTarget:
    """The prepared target with its gap at a few of the draws `thetas`."""
    if prepared.rho is None:
        return prepared
    count = 4 if prepared.is_nearly_gaussian and _has_constant_gap(prepared) else 8
    count = 24 if prepared.candidates.needs_multistart and prepared.is_smooth else count
    chosen = thetas[np.linspace(0, len(thetas) - 1, min(count, len(thetas))).astype(int)]
    if prepared.method is CompetitorMethod.POSTERIOR:
        mean_log_density = compute_mean_log_density(
            prepared.candidates, thetas[:: max(len(thetas) // 128, 1)]
        )
        gap = compute_posterior_gap(prepared.target, prepared.own_index, mean_log_density, chosen)
    else:
        gap = compute_supremum_gap(
            prepared.target, prepared.candidate_sets, prepared.own_index, chosen, rng
        )
    return replace(prepared, gap=gap)


def needs_refinement(prepared: PreparedTarget) -> bool:
    """Whether the gap matters, and the competitors are not the user's own."""
    can_refine = prepared.rho is not None and prepared.rho.grid is None
    return can_refine and prepared.gap.mean > prepared.gap_tolerance


def _has_unresolved_gap(prepared: PreparedTarget) -> bool:
    """Whether the ascent, which is the last method, has left a wide gap."""
    return (
        prepared.method is CompetitorMethod.ASCENT
        and prepared.gap.mean > 20 * prepared.gap_tolerance
    )


def _add_best_competitors(prepared: PreparedTarget) -> list[CandidateSet]:
    """The candidate sets with the competitors that showed a gap, the best last."""
    gap, candidate_sets = prepared.gap, list(prepared.candidate_sets)
    for i in np.argsort(gap.values):
        index, competitor = gap.best_competitors[i]
        if gap.values[i] > prepared.gap_tolerance / 8:
            candidates = add_candidates(candidate_sets[index], [competitor.theta], [competitor.l])
            if index == prepared.own_index and gap.values[i] > gap.values.max() / 4:
                offsets = (*candidates.offsets, competitor.theta - gap.thetas[i])
                candidates = replace(candidates, offsets=offsets)
            candidate_sets[index] = candidates
    return candidate_sets


def _escalate_method(candidates: CandidateSet, rng: np.random.Generator) -> CandidateSet:
    """The next method, for a gap that more candidates have not closed."""
    can_escalate = candidates.method in (CompetitorMethod.CANDIDATES, CompetitorMethod.AFFINE)
    if not (can_escalate and candidates.is_smooth):
        return candidates
    if candidates.rho.background is not None and candidates.model_data.d > MAX_SMALL_DIMENSION:
        return set_gaussian_posterior_competitor(candidates, candidates.approximation, rng)
    return replace(candidates, method=CompetitorMethod.ASCENT)


def refine_competitor(prepared: PreparedTarget, rng: np.random.Generator) -> PreparedTarget:
    """Act on the latest gap, by the cheapest means left."""
    own, gap = prepared.candidates, prepared.gap
    prepared = replace(prepared, refinement_count=prepared.refinement_count + 1)
    if gap.mean_log_density is not None:
        return replace_own_candidates(prepared, set_posterior_competitor(own, gap.mean_log_density))
    may_use_posterior = (
        own.rho.background_kind is Background.AUTO
        and own.is_smooth
        and own.method is not CompetitorMethod.SOFTMAX
    )
    own_competitors = [
        competitor for index, competitor in gap.best_competitors if index == prepared.own_index
    ]
    if may_use_posterior and any(
        prepared.is_degenerate_fit(competitor.l) for competitor in own_competitors
    ):
        return replace_own_candidates(
            prepared, set_gaussian_posterior_competitor(own, prepared.approximation, rng)
        )
    candidate_sets = _add_best_competitors(prepared)
    # An affine competitor has no table, so more candidates cannot help it.
    max_count = 1 if gap.mean > 10 * prepared.gap_tolerance else 3
    if own.method is CompetitorMethod.AFFINE or prepared.refinement_count > max_count:
        for index in sorted({index for index, _ in gap.best_competitors}):
            candidate_sets[index] = _escalate_method(candidate_sets[index], rng)
    return replace_candidate_sets(prepared, candidate_sets)


def close_gap[State](
    prepared: PreparedTarget,
    draw: Callable[[PreparedTarget, State], tuple[np.ndarray | None, State]],
    state: State,
    max_rounds: int,
    rng: np.random.Generator,
) -> tuple[PreparedTarget, State]:
    """Draw, measure the gap at the draws and refine the competitors, until the gap is small.

    Parameters
    ----------
    draw
        From the present target and the last state to draws of θ and the next state. Draws of None
        end the loop, with the gap as it was last measured.
    state
        What `draw` takes in the first round.

    Returns
    -------
    The target of the last draws, with its gap, and the last state.
    """
    for round_index in range(max_rounds):
        if round_index:
            prepared = refine_competitor(prepared, rng)
        thetas, state = draw(prepared, state)
        if thetas is None:
            break
        prepared = measure_gap(prepared, thetas, rng)
        if not needs_refinement(prepared) or (round_index and _has_unresolved_gap(prepared)):
            break
    return prepared, state


def close_gap_at_approximation(
    prepared: PreparedTarget, rng: np.random.Generator
) -> PreparedTarget:
    """`close_gap` at draws of the Normal approximation, which cost no sampling."""

    def draw(prepared: PreparedTarget, _: None) -> tuple[np.ndarray, None]:
        return prepared.approximation.draw_points(
            rng, 2 if _has_constant_gap(prepared) else 24
        ), None

    return (
        prepared
        if prepared.method is CompetitorMethod.POSTERIOR
        else close_gap(prepared, draw, None, 6, rng)[0]
    )
