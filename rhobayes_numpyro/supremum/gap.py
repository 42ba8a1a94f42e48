"""The gap: how far the Ψ in use falls short of a harder search, times β."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..competitors.posterior import PosteriorCompetitor
from ..numerics.arrays import as_default_float
from ..target import Target, compute_terms
from .candidates import CandidateSet, CompetitorMethod
from .competitor_search import BestCompetitor, find_best_competitor


class Gap(NamedTuple):
    """The gap at each of `thetas`.

    `best_competitors` are the competitors that showed it, each with the index of its candidate set. A
    posterior competitor has none; `mean_log_density` is then the one that would replace it.
    """

    thetas: np.ndarray
    values: np.ndarray
    best_competitors: tuple[tuple[int, BestCompetitor], ...] = ()
    mean_log_density: np.ndarray | None = None

    @property
    def mean(self) -> float:
        return float(self.values.mean())


UNMEASURED_GAP = Gap(np.empty(0), np.full(1, np.nan))  # nothing has been measured


def compute_supremum_gap(
    target: Target,
    candidate_sets: Sequence[CandidateSet],
    own_index: int,
    thetas: np.ndarray,
    rng: np.random.Generator,
) -> Gap:
    """`thetas` belong to the model whose candidates are at `own_index`."""
    own, values, competitors = candidate_sets[own_index], [], []
    for i, theta in enumerate(thetas):
        psi, _, l = compute_terms(target, theta)
        multistart_level = 2 if i % 4 == 0 else int(own.needs_multistart)
        found = {
            index: find_best_competitor(
                candidates, l, rng, theta if candidates is own else None, multistart_level
            )
            for index, candidates in enumerate(candidate_sets)
            if candidates.method is not CompetitorMethod.POSTERIOR  # which is no supremum
        }
        penalized = {index: found[index].psi - float(target.penalties[index]) for index in found}
        best = max(penalized, key=penalized.__getitem__)
        values.append(own.rho.beta * max(penalized[best] - psi, 0))
        competitors.append((best, found[best]))
    return Gap(thetas, np.array(values), tuple(competitors))


def compute_posterior_gap(
    target: Target, own_index: int, mean_log_density: np.ndarray, thetas: np.ndarray
) -> Gap:
    """No supremum is taken, so the gap is how Ψ changes, beyond a constant, under `mean_log_density`."""
    competitors = list(target.competitors)
    competitors[own_index] = PosteriorCompetitor(as_default_float(mean_log_density))
    updated = target._replace(competitors=tuple(competitors))
    change = np.array([compute_terms(updated, t)[0] - compute_terms(target, t)[0] for t in thetas])
    return Gap(
        thetas,
        float(target.beta) * np.abs(change - change.mean()),
        mean_log_density=mean_log_density,
    )
