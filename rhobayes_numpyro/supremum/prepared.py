"""The target of one solution, with the state of the search for its supremum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.typing import ArrayLike

from ..contamination.adjustment import Adjustment, fit_adjustment
from ..contamination.result import Pilot, PilotKind
from ..contrast import make_contrast
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.gaussian import GaussianApproximation, select_distinct_modes
from ..optimization.modes import MAX_SMALL_DIMENSION, is_overparameterized
from ..optimization.objective import Objective
from ..settings import Background, Rho
from ..target import Target, make_bayes_target
from .candidates import (
    CandidateSet,
    CompetitorMethod,
    build_competitor,
    init_candidates,
    set_gaussian_posterior_competitor,
    set_posterior_competitor,
)
from .competitor_search import add_initial_candidates
from .gap import UNMEASURED_GAP, Gap


@dataclass(frozen=True, eq=False)
class PreparedTarget:
    """The posterior of one model: the ρ-posterior, or with `rho` None the ordinary one.

    Attributes
    ----------
    probability
        The probability of the pilot's solution.
    target
        The log-density that samplers run on.
    approximation, laplace_error
        A Normal approximation of `target`, and its error in log-density; inf if it is only a guess.
    objective
        Close to the log of `target` and cheaper to maximise; None if there are no gradients.
    other_modes
        Values of θ that may lead to modes outside the approximation.
    adjustment
        Maps a draw of `target` to the θ that is reported.
    candidate_sets, own_index
        The competitors of each model, and the index of this one's. Only `select` has several.
    gap, refinement_count
        The latest measurement of the gap, and how often the competitors were changed to close it.
    """

    model_data: ModelData
    rho: Rho | None
    pilot: Pilot
    probability: float
    target: Target
    approximation: GaussianApproximation
    laplace_error: float
    objective: Objective | None
    other_modes: tuple[np.ndarray, ...]
    adjustment: Adjustment
    candidate_sets: tuple[CandidateSet, ...]
    own_index: int = 0
    gap: Gap = UNMEASURED_GAP
    refinement_count: int = 0

    @property
    def candidates(self) -> CandidateSet:
        return self.candidate_sets[self.own_index]

    @property
    def method(self) -> CompetitorMethod | None:
        return None if self.rho is None else self.candidates.method

    @property
    def is_smooth(self) -> bool:
        return self.objective is not None

    @property
    def shares_pilot_mode(self) -> bool:
        return _shares_pilot_mode(self.rho, self.pilot)

    @property
    def is_nearly_gaussian(self) -> bool:
        """Whether the approximation needs no adaptation."""
        is_accurate = self.laplace_error < 0.35 + self.model_data.d / 200
        return is_accurate and self.method is not CompetitorMethod.ASCENT

    @property
    def gap_tolerance(self) -> float:
        """The mean gap that is allowed.

        It grows with d, because the gap's spread, which is what can move the posterior, is then a
        smaller part of it; and with the rounding error of a sum of n terms.
        """
        has_no_background = self.rho is not None and self.rho.background is None
        allowed = 0.03 if has_no_background else 0.04 * max(1, self.model_data.d / 8)
        return allowed + 2 * self.model_data.n * float(np.finfo(as_default_float(0).dtype).eps)

    def is_degenerate_fit(self, l: np.ndarray) -> bool:
        """Whether exp(l) fits most of the data exactly, as ties and rounding can allow."""
        with np.errstate(invalid="ignore"):
            return bool(np.mean((l - self.pilot.l)[self.model_data.is_active] > 3) > 0.5)


def _shares_pilot_mode(rho: Rho | None, pilot: Pilot) -> bool:
    """Whether the pilot's mode should be the posterior's too."""
    uses_default_target = rho is None or (
        rho.background_kind is Background.AUTO and rho.grid is None
    )
    return uses_default_target and pilot.kind is PilotKind.MODE


def select_other_modes(
    approximation: GaussianApproximation, points: Sequence[np.ndarray]
) -> tuple[np.ndarray, ...]:
    """The `points` that are distinct from the approximation's center and from each other."""
    modes = [approximation, *map(approximation.move_to, points)]
    return tuple(modes[index].center for index in select_distinct_modes(modes)[1:])


def _build_target(
    candidate_sets: Sequence[CandidateSet], own_index: int, penalties: ArrayLike
) -> Target:
    own = candidate_sets[own_index]
    return Target(
        own.model_data.model,
        jax.device_put(own.contrast),
        as_default_float(own.rho.beta),
        tuple(build_competitor(candidates, candidates is own) for candidates in candidate_sets),
        as_default_float(penalties),
    )


def replace_candidate_sets(
    prepared: PreparedTarget,
    candidate_sets: Sequence[CandidateSet],
    penalties: ArrayLike | None = None,
) -> PreparedTarget:
    """The prepared target with other competitors, and with other `penalties` if they are given."""
    penalties = prepared.target.penalties if penalties is None else penalties
    target = _build_target(candidate_sets, prepared.own_index, penalties)
    return replace(prepared, target=target, candidate_sets=tuple(candidate_sets))


def replace_own_candidates(prepared: PreparedTarget, candidates: CandidateSet) -> PreparedTarget:
    candidate_sets = list(prepared.candidate_sets)
    candidate_sets[prepared.own_index] = candidates
    return replace_candidate_sets(prepared, candidate_sets)


def _has_weakly_informed_parameter(model_data: ModelData, pilot: Pilot) -> bool:
    """Whether at most three of many observations inform some parameter, as in a rare category.

    Their bounded terms alone could not hold it against the volume of a vague prior.
    """
    if pilot.kind is not PilotKind.MODE or model_data.n < 20:
        return False
    objective = Objective.for_competitor(
        model_data, make_contrast(model_data.weights, pilot.log_floor), pilot.l
    )
    for theta in pilot.approximation.center + 20 * np.diag(pilot.approximation.conditional_sd):
        if (
            objective(theta)[0] > -14
            and (pilot.l - objective.compute_pointwise(theta))[pilot.outlier_log_odds < 0].max()
            > 30
        ):
            return True
    return False


def _can_competitor_overfit(model_data: ModelData, pilot: Pilot) -> bool:
    """Whether a competitor that ignores the prior could overfit groups, single points or ties."""
    has_groups = model_data.d > MAX_SMALL_DIMENSION and (
        model_data.layout.is_hierarchical or pilot.kind is PilotKind.NO_REGULAR_MODE
    )
    return pilot.kind is not PilotKind.NONSMOOTH and (
        has_groups
        or pilot.has_ties
        or is_overparameterized(model_data)
        or _has_weakly_informed_parameter(model_data, pilot)
    )


def _choose_first_candidates(
    candidates: CandidateSet, pilot: Pilot, rng: np.random.Generator
) -> CandidateSet:
    may_use_posterior = (
        candidates.rho.background is not None and candidates.method is CompetitorMethod.CANDIDATES
    )
    if not (may_use_posterior and _can_competitor_overfit(candidates.model_data, pilot)):
        return add_initial_candidates(candidates, pilot.l, rng)
    if pilot.kind is PilotKind.NO_REGULAR_MODE:
        return set_posterior_competitor(candidates, candidates.contrast.add_background(pilot.l, np))
    return set_gaussian_posterior_competitor(candidates, pilot.approximation, rng)


def _approximate_rho_posterior(
    candidates: CandidateSet, pilot: Pilot
) -> tuple[Objective, GaussianApproximation]:
    """With the latest candidate standing for them all."""
    model_data, contrast, rho = candidates.model_data, candidates.contrast, candidates.rho
    log_density = contrast.add_background(pilot.l, np) if rho.grid else candidates.log_densities[-1]
    objective = Objective.for_rho_posterior(model_data, contrast, rho.beta, log_density)
    if pilot.kind is not PilotKind.MODE:
        return objective, pilot.approximation
    has_same_curvature = rho.beta == 4 and model_data.n > 100
    return objective, objective.maximize_and_fit_laplace(
        pilot.approximation, 1 if has_same_curvature else 0
    )


def prepare_solution(
    model_data: ModelData,
    rho: Rho | None,
    pilot: Pilot,
    log_floor: np.ndarray | None,
    probability: float = 1.0,
) -> PreparedTarget:
    """The target under `log_floor`, with its first competitors. Its gap is not yet measured."""
    rng, is_smooth = np.random.default_rng(2), pilot.kind is not PilotKind.NONSMOOTH
    other_modes = select_other_modes(
        pilot.approximation, () if pilot.has_ties else pilot.other_modes
    )
    candidate_sets: tuple[CandidateSet, ...] = ()
    if rho is None:
        objective = Objective.for_posterior(model_data, model_data.weights, pilot.l)
        approximation = pilot.approximation
    else:
        contrast = make_contrast(model_data.weights, log_floor)
        candidates = init_candidates(
            model_data, contrast, rho, pilot.approximation, other_modes, is_smooth
        )
        candidate_sets = (_choose_first_candidates(candidates, pilot, rng),)
        objective, approximation = _approximate_rho_posterior(candidate_sets[0], pilot)
    shares_pilot_mode = _shares_pilot_mode(rho, pilot)
    laplace_error = (
        objective.compute_laplace_error(approximation, rng) if shares_pilot_mode else np.inf
    )
    if is_smooth:
        # A row whose log-density is already huge may overflow anywhere in the posterior.
        probes = approximation.draw_points(rng, 32 if np.any(pilot.l < -1e6) else 3, 3.0)
        for theta in (approximation.center, *probes):
            objective.enable_safe_derivatives_if_needed(theta)
    has_fitted_floor = rho is not None and rho.background_kind is Background.AUTO
    adjustment = fit_adjustment(model_data, pilot) if has_fitted_floor else Adjustment()
    return PreparedTarget(
        model_data=model_data,
        rho=rho,
        pilot=pilot,
        probability=probability,
        target=_build_target(candidate_sets, 0, np.zeros(1))
        if rho
        else make_bayes_target(model_data, model_data.weights, pilot.l),
        approximation=approximation,
        laplace_error=laplace_error,
        objective=objective if is_smooth else None,
        other_modes=other_modes,
        adjustment=adjustment,
        candidate_sets=candidate_sets,
    )
