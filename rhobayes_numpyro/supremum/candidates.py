"""One model's candidate competitors, and their compiled form."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

import jax
import numpy as np

from ..competitors.affine import AffineCompetitor
from ..competitors.ascent import OFFSET_COUNT, AscentCompetitor
from ..competitors.posterior import PosteriorCompetitor
from ..competitors.protocol import Competitor
from ..competitors.table import SoftMaxCompetitor, TableCompetitor, get_table_capacity
from ..contrast import Contrast
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.gaussian import GaussianApproximation
from ..optimization.derivative_free import compute_pointwise_batch, enumerate_thetas
from ..optimization.objective import Objective
from ..settings import Background, Grid, Rho, SoftMax
from ..validation import require_memory
from .grid import evaluate_grid


class CompetitorMethod(StrEnum):
    """How Ψ is computed. The values are stored in fits."""

    CANDIDATES = "candidates"  # a maximum over a table that the search fills
    AFFINE = "followers"  # a maximum over affine functions of θ
    ASCENT = "ascent"  # an inner maximisation
    POSTERIOR = "posterior"  # the pilot posterior, by each observation's mean log-density
    ENUMERATION = "enumeration"  # every value of a finite model
    GRID = "grid"
    SOFTMAX = "softmax"


@dataclass(frozen=True, eq=False)
class CandidateSet:
    """One model's side of the supremum.

    Attributes
    ----------
    approximation, other_modes
        The coordinates and the starts of a search for a competitor.
    is_smooth
        Whether that search can use gradients.
    points, log_densities
        The candidates' θ, and their log-densities with the background added.
    offsets
        From earlier values of θ to their best competitors.
    affine
        The competitor of the method `AFFINE`.
    """

    model_data: ModelData
    contrast: Contrast
    rho: Rho
    approximation: GaussianApproximation
    other_modes: tuple[np.ndarray, ...]
    is_smooth: bool
    method: CompetitorMethod
    points: tuple[np.ndarray, ...] = ()
    log_densities: tuple[np.ndarray, ...] = ()
    offsets: tuple[np.ndarray, ...] = ()
    affine: AffineCompetitor | None = None

    @property
    def needs_multistart(self) -> bool:
        """With the automatic background and many rows, the supremum has one maximiser."""
        has_automatic_background = self.rho.background_kind is Background.AUTO
        return not has_automatic_background or self.model_data.n < 10 * self.model_data.d


def init_candidates(
    model_data: ModelData,
    contrast: Contrast,
    rho: Rho,
    approximation: GaussianApproximation,
    other_modes: tuple[np.ndarray, ...],
    is_smooth: bool,
) -> CandidateSet:
    """The user's grid, or every value of a finite model, or no candidates."""
    methods = {Grid: CompetitorMethod.GRID, SoftMax: CompetitorMethod.SOFTMAX}
    method = methods.get(type(rho.competitor), CompetitorMethod.CANDIDATES)
    candidates = CandidateSet(
        model_data, contrast, rho, approximation, other_modes, is_smooth, method
    )
    if rho.grid is not None:
        l_batch = contrast.add_background(evaluate_grid(model_data, rho.grid), np)
        return replace(candidates, log_densities=tuple(l_batch))
    if not model_data.layout.has_finite_state_space:
        return candidates
    thetas = enumerate_thetas(model_data)
    require_memory(24.0 * len(thetas) * model_data.n, "This finite model", "Use fewer values.")
    if method is CompetitorMethod.CANDIDATES:
        candidates = replace(candidates, method=CompetitorMethod.ENUMERATION)
    return add_candidates(
        candidates, thetas, compute_pointwise_batch(model_data, thetas), len(thetas)
    )


def add_candidates(
    candidates: CandidateSet,
    points: Iterable[np.ndarray],
    log_densities: Iterable[np.ndarray],
    capacity: int | None = None,
) -> CandidateSet:
    """Beyond the table's `capacity`, the oldest candidates are dropped."""
    capacity = capacity or get_table_capacity(len(candidates.model_data.weights))
    l_batch = (candidates.contrast.add_background(np.asarray(l), np) for l in log_densities)
    return replace(
        candidates,
        points=(*candidates.points, *points)[-capacity:],
        log_densities=(*candidates.log_densities, *l_batch)[-capacity:],
    )


def compute_mean_log_density(candidates: CandidateSet, thetas: np.ndarray) -> np.ndarray:
    """Each observation's mean log-density over `thetas`, with the background added."""
    objective = Objective.for_posterior(candidates.model_data, candidates.model_data.weights)
    l_batch = (
        candidates.contrast.add_background(objective.compute_pointwise(t), np) for t in thetas
    )
    return np.asarray(sum(l_batch)) / len(thetas)


def set_posterior_competitor(
    candidates: CandidateSet, mean_log_density: np.ndarray
) -> CandidateSet:
    """Let the posterior with this `mean_log_density` be the competitor."""
    points = (candidates.approximation.center,)
    return replace(
        candidates,
        method=CompetitorMethod.POSTERIOR,
        points=points,
        log_densities=(mean_log_density,),
    )


def set_gaussian_posterior_competitor(
    candidates: CandidateSet, approximation: GaussianApproximation, rng: np.random.Generator
) -> CandidateSet:
    return set_posterior_competitor(
        candidates, compute_mean_log_density(candidates, approximation.draw_points(rng, 64))
    )


def _build_softmax(candidates: CandidateSet, settings: SoftMax) -> SoftMaxCompetitor:
    count = len(candidates.log_densities)
    # Automatic candidates are padded to a power of 4, so that adding some seldom compiles anything.
    size = count if settings.candidates else 4 ** int(np.ceil(np.log2(max(count, 16)) / 2))
    temperature = settings.temperature or 0.05 / candidates.rho.beta / np.log(count + 1)
    return SoftMaxCompetitor(
        TableCompetitor.from_log_densities(candidates.log_densities, size),
        as_default_float(temperature),
    )


def _build_ascent(
    candidates: CandidateSet, table: TableCompetitor, is_own: bool
) -> AscentCompetitor:
    d = candidates.model_data.d
    offsets = np.resize([np.zeros(d), *candidates.offsets[::-1]][:OFFSET_COUNT], (OFFSET_COUNT, d))
    return AscentCompetitor(
        candidates.model_data.model,
        table,
        as_default_float(np.resize(candidates.points, (len(table.log_densities), d))),
        as_default_float(offsets) if is_own else None,
        candidates.approximation.to_default_float(),
    )


def build_competitor(candidates: CandidateSet, is_own: bool) -> Competitor:
    """The compiled form. `is_own` says that t belongs to this model, and so competes with itself."""
    method, l_batch = candidates.method, candidates.log_densities
    if isinstance(settings := candidates.rho.competitor, SoftMax):
        return _build_softmax(candidates, settings)
    if method is CompetitorMethod.POSTERIOR:
        return jax.device_put(PosteriorCompetitor(as_default_float(l_batch[0])))
    if method in (CompetitorMethod.GRID, CompetitorMethod.ENUMERATION):
        return TableCompetitor.from_log_densities(l_batch, len(l_batch))
    if method is CompetitorMethod.AFFINE and is_own:
        assert candidates.affine is not None
        return candidates.affine
    capacity = get_table_capacity(len(candidates.model_data.weights))
    table = TableCompetitor.from_log_densities(l_batch, capacity, 0.0 if is_own else -np.inf)
    if method is CompetitorMethod.ASCENT:
        return jax.device_put(_build_ascent(candidates, table, is_own))
    return table
