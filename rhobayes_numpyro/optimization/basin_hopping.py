"""The local modes of a posterior, from many starts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..model.reader import ModelData
from ..numerics.gaussian import is_new_mode, select_distinct_modes
from .modes import WeightedFit, compute_prior_approximation, find_mode, is_large_sample

_HOPS_PER_SCORE = 16  # for each distinct score that has been met
_MAX_KEPT = 8
_MIN_SCORE_MARGIN = 15.0  # in log-density, of a clearly best mode over the last one kept


class ModeSearch(NamedTuple):
    """`has_unvisited_modes` says that the hop limit was reached, and no mode leads by `_MIN_SCORE_MARGIN`."""

    fits: list[WeightedFit]
    has_unvisited_modes: bool


def _search_from_starts(
    model_data: ModelData,
    known: list[WeightedFit],
    starts: list[WeightedFit],
    weight_options: list,
    extra_weights: Sequence,
) -> list[WeightedFit]:
    """Use 2 or 5 starts; or all, if they reach a new mode or a parameter stays near its prior.

    That is how an unused mixture component looks. The `extra_weights` are then tried too.
    """
    found, approximation = list(known), known[0].approximation
    is_diffuse = (
        approximation.sd
        > 0.15 * np.sqrt(model_data.n) * compute_prior_approximation(model_data).factor
    )
    is_ambiguous = is_diffuse.any() and model_data.n > 40
    for i, start in enumerate(starts):
        if i >= (2 if is_large_sample(model_data) else 5) and not is_ambiguous:
            break
        fit = start._replace(approximation=approximation.move_to(start.approximation.center))
        options = [*weight_options, *extra_weights] if is_ambiguous else weight_options
        for rounds in (2, 4):
            fit = find_mode(model_data, fit, options[i % len(options)], rounds)
            if not is_new_mode(fit.approximation.center, (old.approximation for old in found)):
                break
        else:
            laplace, proper = fit.make_objective(model_data).fit_laplace(fit.approximation, 3)
            found, is_ambiguous = found + [fit._replace(approximation=laplace)] * proper, True
    return found[len(known) :]


class _BasinHopping:
    """Basin hopping on a multimodal posterior, such as a periodic one.

    Each hop draws half of the best mode's coordinates anew from the prior, and maximises. It uses the
    `inlier_weights`, and the `all_row_weights` where it predicts those rows: a narrow bump in a curve
    looks like a few outliers until it is found.
    """

    def __init__(
        self,
        model_data: ModelData,
        fits: list[WeightedFit],
        inlier_weights: np.ndarray,
        all_row_weights: np.ndarray,
    ) -> None:
        self.model_data, self.fits, self.inlier_weights = model_data, list(fits), inlier_weights
        self.weights = np.maximum(inlier_weights, all_row_weights)
        self.min_log_density = np.where(
            inlier_weights > 0, -1e30, np.nanmedian(fits[0].l[inlier_weights > 0]) - 6
        )
        self.scores = [self.compute_score(fit) for fit in fits]
        # Modes that only swap labels have one score.
        self.distinct_score_count = 1 + int(np.sum(np.diff(np.sort(self.scores)) > 0.3))

    def compute_score(self, fit: WeightedFit) -> float:
        return float(
            fit.log_prior + np.fmax(fit.l, self.min_log_density).clip(max=1e3) @ self.weights
        )

    def _maximize(self, fit: WeightedFit) -> WeightedFit:
        weights = self.inlier_weights
        for _ in range(3):
            fit, last = find_mode(self.model_data, fit, weights, 2, is_precise=True), weights
            if np.array_equal(weights := self.weights * (fit.l > self.min_log_density), last):
                break
        return fit

    def _record_mode(self, fit: WeightedFit) -> None:
        score, center = self.compute_score(fit), fit.approximation.center
        same = [i for i, old in enumerate(self.fits) if old.approximation.contains_point(center)]
        if any(score < self.scores[i] + 0.3 for i in same):
            return
        if np.abs(np.subtract(self.scores, score)).min() < 0.02:
            return
        approximation, proper = fit.make_objective(self.model_data).fit_laplace(
            fit.approximation, 3
        )
        if proper:
            self.fits.append(fit._replace(approximation=approximation))
            self.scores.append(score)
            self.distinct_score_count += not same

    def run(self) -> bool:
        """Return `ModeSearch.has_unvisited_modes`."""
        model_data, rng = self.model_data, np.random.default_rng(0)
        # A mixture's best mode has many copies.
        hops_per_score = 3 if model_data.layout.has_mixture else _HOPS_PER_SCORE
        for hop in range(int(np.clip(2e7 / model_data.n / model_data.d, 64, 512))):
            if hop >= hops_per_score * self.distinct_score_count:
                return False
            best = self.fits[np.argmax(self.scores)]
            redrawn = rng.permutation(model_data.d) < model_data.d / 2
            theta = np.where(redrawn, rng.choice(model_data.prior_draws), best.approximation.center)
            self._record_mode(
                self._maximize(best._replace(approximation=best.approximation.move_to(theta)))
            )
        ranked = self.rank_modes()
        return self.compute_score(ranked[0]) < self.compute_score(ranked[-1]) + _MIN_SCORE_MARGIN

    def rank_modes(self) -> list[WeightedFit]:
        """The highest distinct modes, the best first."""
        fits = [self.fits[i] for i in np.argsort(self.scores)[::-1]]
        return [fits[i] for i in select_distinct_modes([fit.approximation for fit in fits])][
            :_MAX_KEPT
        ]


def find_other_modes(
    model_data: ModelData,
    known: list[WeightedFit],
    starts: list[WeightedFit],
    weight_options: list[np.ndarray],
    extra_weights: Sequence[np.ndarray] = (),
) -> ModeSearch:
    """The best modes, besides those `known`, that `starts` lead to under any of `weight_options`."""
    found = _search_from_starts(model_data, known, starts, weight_options, extra_weights)
    if not found or not len(model_data.prior_draws):
        return ModeSearch(found, False)
    hopping = _BasinHopping(model_data, [known[0], *found], weight_options[0], weight_options[-1])
    if hopping.distinct_score_count < 3:
        return ModeSearch(found, False)
    has_unvisited_modes = hopping.run()
    return ModeSearch(
        [fit for fit in hopping.rank_modes() if fit is not known[0]], has_unvisited_modes
    )
