"""A Normal approximation to the ρ-posterior, fitted in the pilot's whitened coordinates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from arviz_stats.base import array_stats
from numpyro.infer import autoguide
from scipy import special

from ..errors import ModelError, emit_warnings
from ..model.data import Data
from ..model.reader import ModelData
from ..model.tracing import HANDLER_LOCK
from ..numerics.arrays import as_default_float
from ..numerics.compilation import compile_async, jit_program, limit_blas_threads
from ..numerics.gaussian import MAX_DENSE_DIMENSION, GaussianApproximation
from ..numerics.progress import Progress, make_progress_bar
from ..optimization.modes import LARGE_ROW_COUNT
from ..results.container import Fit
from ..results.export import Exporter
from ..settings import Background, Rho, as_rho
from ..supremum.prepared import PreparedTarget
from ..supremum.refinement import close_gap, make_search_rng
from ..target import (
    BATCH_SIZE,
    Target,
    compile_log_densities_async,
    compute_log_densities,
    make_abstract_target,
)
from ..validation import check_choice, check_count
from .assembly import SolutionDraws, allocate_draws, assemble_fit
from .chain_sampling import choose_sampler
from .modes import find_modes
from .prepare import prepare_targets, read_continuous_model

_GUIDES = {
    "full-rank": (autoguide.AutoMultivariateNormal, "auto_scale_tril"),
    "mean-field": (autoguide.AutoDiagonalNormal, "auto_scale"),
}
_BLOCK_SIZE, _MAX_BLOCKS = 50, 200
# Log-weights with this standard deviation can move a mean by at most as many sds.
_EXACT_WEIGHT_SD, _MAX_WEIGHT_SD = 0.12, 0.19
_MAX_DENSITY_EVALUATIONS = 2**24  # beyond this, one batch of nearly equal weights is check enough
_TOLERANCE = 0.06  # the largest move between two blocks' averages, in posterior standard deviations


def _optimize_block(
    target: Target,
    approximation: GaussianApproximation,
    noise: jax.Array,
    learning_rate: jax.Array,
    guide: str,
) -> tuple:
    """A step for each row of noise, from the approximation's standard Normal: the average mean and scale."""
    d, (family, scale_name) = len(approximation.center), _GUIDES[guide]
    # BlackJAX's step draws its noise inside the program, and makes a fit a sixth longer.
    q = family(None)  # only its parameterization is used
    clipped = optax.chain(optax.clip_by_global_norm(3.0 * d), optax.sgd(learning_rate))
    optimizer = optax.chain(optax.zero_nans(), optax.apply_if_finite(clipped, _BLOCK_SIZE))

    def constrain(loc: jax.Array, free: jax.Array) -> dict[str, jax.Array]:
        """The guide's parameters. Its own transform would take longer to compile than all else."""
        scale = jnp.exp(free / 2)
        if guide == "full-rank":
            scale = jnp.tril(free, -1) + jnp.diag(jnp.diag(scale))
        return {"auto_loc": loc, scale_name: scale}

    def compute_loss(free: tuple, draw: jax.Array) -> jax.Array:
        # The negative ELBO without its score term (Roeder, Wu and Duvenaud 2017), so that the
        # gradient's noise vanishes as the guide becomes exact.
        z = q.get_transform(params := constrain(*free))(draw)
        with HANDLER_LOCK, numpyro.validation_enabled(False):
            own = q.get_posterior(jax.lax.stop_gradient(params)).log_prob(z).sum()
        return own - target.log_density(approximation.to_theta(z))

    def step(carry: tuple, draw: jax.Array) -> tuple:
        updates, state = optimizer.update(jax.grad(compute_loss)(carry[0], draw), carry[1])
        free = optax.apply_updates(carry[0], updates)
        return (free, state), free

    start = jnp.zeros(d), jnp.zeros((d, d) if guide == "full-rank" else d)
    path: tuple = jax.lax.scan(step, (start, optimizer.init(start)), noise)[1]
    fitted = constrain(*(v[_BLOCK_SIZE // 3 :].mean(0) for v in path))
    return fitted["auto_loc"], fitted[scale_name]


_run_block = jit_program(_optimize_block, static=("guide",), optimization_level=1)


def _start_compilation(model_data: ModelData, guide: str) -> list[Callable]:
    """Compile for the usual target while the pilot runs. Large data seldom need the descent."""
    if model_data.model.mesh or model_data.d > MAX_DENSE_DIMENSION:
        return []
    target, d = make_abstract_target(model_data.model), model_data.d
    compilation_waiters = compile_log_densities_async(target)
    if model_data.n < LARGE_ROW_COUNT:
        approximation = GaussianApproximation(
            as_default_float(np.zeros(d)),
            as_default_float(np.eye(d) if guide == "full-rank" else np.ones(d)),
        )
        noise = as_default_float(np.zeros((_BLOCK_SIZE, d)))
        compilation_waiters.append(
            compile_async(
                _run_block, target, approximation, noise, as_default_float(0), guide=guide
            )
        )
    return compilation_waiters


def _optimize_guide(
    target: Target,
    approximation: GaussianApproximation,
    guide: str,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[GaussianApproximation, int]:
    """Re-whiten after each block, so that plain gradient steps are natural ones. Gives the steps taken."""
    learning_rate, previous_move = (
        min(0.1, 1 / len(approximation.center)) if guide == "full-rank" else 0.1,
        np.inf,
    )
    first_rate = learning_rate
    for count in range(1, _MAX_BLOCKS + 1):
        noise = as_default_float(rng.standard_normal((_BLOCK_SIZE, len(approximation.center))))
        loc, scale = jax.device_get(
            _run_block(
                target,
                approximation.to_default_float(),
                noise,
                as_default_float(learning_rate),
                guide=guide,
            )
        )
        approximation = GaussianApproximation(
            approximation.to_theta(loc),
            approximation.factor @ scale if scale.ndim == 2 else approximation.factor * scale,
        )
        move = max(np.abs(loc).max(), np.abs(np.log(GaussianApproximation(loc, scale).sd)).max())
        progress(_BLOCK_SIZE)
        if move < _TOLERANCE * min(1, (learning_rate / first_rate) ** 0.25):
            return approximation, count * _BLOCK_SIZE
        # A move that has stopped falling is noise, so reduce the rate.
        learning_rate, previous_move = (
            learning_rate * (0.7 if move > 0.9 * previous_move else 1),
            move,
        )
    return approximation, _MAX_BLOCKS * _BLOCK_SIZE


@dataclass
class _ImportanceSample:
    """The draws `z` of an approximation, and the target's log-density at the first of them."""

    z: np.ndarray
    log_density: np.ndarray

    @property
    def log_weights(self) -> np.ndarray:
        values = self.log_density + (self.z[: len(self.log_density)] ** 2).sum(1) / 2
        return np.maximum(values, values.max() - 1e3)

    def compute_elbo(self, approximation: GaussianApproximation) -> float:
        """Up to a constant, if the draws are of this `approximation`."""
        return float(np.mean(self.log_weights)) + approximation.log_volume

    @cached_property
    def pareto_k(self) -> float:
        return float(array_stats.psislw(-self.log_weights)[1])

    @property
    def effective_share(self) -> float:
        """The effective number of draws under the weights, over their number."""
        return 1 / np.sum(special.softmax(self.log_weights) ** 2) / len(self.log_density)


class _GuideFit(NamedTuple):
    """`step_count` is that of the last optimisation, and 0 if none was needed."""

    approximation: GaussianApproximation
    importance: _ImportanceSample
    step_count: int


def _refine_guide(
    prepared: PreparedTarget,
    last: _GuideFit,
    guide: str,
    rng: np.random.Generator,
    progress: Progress,
) -> _GuideFit:
    """Optimise the guide, unless its log-weights on the present target are nearly constant."""
    z, approximation = last.importance.z, last.approximation

    def evaluate_guide(approximation: GaussianApproximation) -> _ImportanceSample:
        thetas = approximation.to_theta(z[:BATCH_SIZE])
        return _ImportanceSample(z, compute_log_densities(prepared.target, thetas))

    rounding_error = 6 * prepared.model_data.n * np.finfo(as_default_float(0).dtype).eps
    before = evaluate_guide(approximation)
    if before.log_weights.std() < min(_EXACT_WEIGHT_SD + rounding_error, _MAX_WEIGHT_SD):
        return last._replace(importance=before)
    optimized, step_count = _optimize_guide(prepared.target, approximation, guide, rng, progress)
    after = evaluate_guide(optimized)
    if after.compute_elbo(optimized) > before.compute_elbo(approximation) - 1:
        return _GuideFit(optimized, after, step_count)
    return _GuideFit(approximation, before, step_count)  # in a funnel the optimiser can diverge


def _draw_solution(
    prepared: PreparedTarget, guide: str, count: int, rng: np.random.Generator, progress: Progress
) -> SolutionDraws:
    search_rng = make_search_rng()
    prepared, modes = find_modes(prepared, choose_sampler(prepared, "nuts"), search_rng, progress)
    z = rng.standard_normal((max(count, BATCH_SIZE), prepared.model_data.d))

    def draw(prepared: PreparedTarget, last: _GuideFit) -> tuple[np.ndarray | None, _GuideFit]:
        fitted = _refine_guide(prepared, last, guide, rng, progress)
        # `find_modes` has measured the gap under a Normal about the pilot.
        is_unmoved = (
            prepared.is_nearly_gaussian and not prepared.other_modes and not fitted.step_count
        )
        is_measured = is_unmoved and prepared.gap.mean <= prepared.gap_tolerance
        return None if is_measured else fitted.approximation.to_theta(z), fitted

    start = prepared.approximation
    start = (
        start.to_dense() if guide == "full-rank" else start._replace(factor=start.conditional_sd)
    )
    first = _GuideFit(start, _ImportanceSample(z, np.empty(0)), 0)
    prepared, (approximation, importance, steps) = close_gap(prepared, draw, first, 4, search_rng)
    prepared = replace(prepared, approximation=approximation)
    is_exact = importance.effective_share > 0.95 and importance.pareto_k < 0.7
    if len(z) > BATCH_SIZE and not (
        is_exact and prepared.model_data.n * len(z) > _MAX_DENSITY_EVALUATIONS
    ):
        rest = compute_log_densities(prepared.target, approximation.to_theta(z[BATCH_SIZE:]))
        importance = _ImportanceSample(z, np.r_[importance.log_density, rest])
    k, effective_share, notes = importance.pareto_k, importance.effective_share, []
    # The estimate of k is noisy, so it is read with the share of the draws that the weights leave.
    if (not k <= 0.7 and effective_share < 0.9) or (k > 0.5 and effective_share < 0.5):
        notes.append(f"Pareto k is {k:.2f}: the approximation is unreliable. Use sample instead.")
    if steps == _BLOCK_SIZE * _MAX_BLOCKS:
        notes.append("The variational fit did not converge. Use sample instead.")
    attrs = {"sampler": f"variational, {guide}", "pareto_k": k, "num_steps": steps}
    theta, stats = (
        prepared.approximation.to_theta(z[None, :count]),
        {"lp": importance.log_density[None, :count]},
    )
    return SolutionDraws(prepared, theta, stats, attrs, modes, notes)


@limit_blas_threads
def variational(
    model: Callable,
    data: Data = None,
    rho: bool | Rho = True,
    seed: int = 0,
    *,
    guide: str = "full-rank",
    num_samples: int = 1000,
    progress_bar: bool = True,
    coords: Mapping[str, Sequence] | None = None,
    dims: Mapping[str, Sequence] | None = None,
) -> Fit:
    """Draw from a Normal approximation of the ρ-posterior.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, False for the ordinary posterior, or a `Rho`.
    seed
        The seed of the random number generator.
    guide
        "full-rank" or "mean-field".
    num_samples
        The number of draws, at least 100.
    progress_bar
        Whether to show a progress bar after one second.
    coords, dims
        Labels by axis, and axis names by site, as in ArviZ.

    Returns
    -------
    xarray.DataTree
        One chain, in the container that `sample` returns. If its attr `pareto_k` is above 0.7, use
        `sample` instead.

    Raises
    ------
    ModelError
        As for `sample`, and if the model has no gradients.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.variational(model, {"y": NEWCOMB}, progress_bar=False)
    >>> round(float(fit.posterior.mu.mean()))
    28
    """
    rho_settings = as_rho(rho)
    check_choice("guide", guide, *_GUIDES)
    check_count("num_samples", num_samples, 100)
    check_count("seed", seed, 0)
    model_data = read_continuous_model(model, data, rho_settings, "variational")
    exporter, rng = (
        Exporter(model_data, (1, num_samples), coords, dims),
        np.random.default_rng(seed),
    )
    with make_progress_bar("variational", progress_bar) as bar:
        automatic = (
            rho_settings
            and rho_settings.background_kind is Background.AUTO
            and rho_settings.competitor == "auto"
        )
        compilation_waiters = _start_compilation(model_data, guide) if automatic else []
        prepared_targets = prepare_targets(model_data, rho_settings, bar.update)
        if not prepared_targets[0].is_smooth:
            raise ModelError(
                f"variational needs gradients, which sites {[s.name for s in model_data.layout.sites]} "
                "lack: their support moves with the parameters, or their density jumps. Use sample."
            )
        exporter.compile()
        for wait in compilation_waiters:
            wait()
        solutions = [
            _draw_solution(prepared, guide, count, rng, bar.update)
            for prepared, count in allocate_draws(prepared_targets, num_samples)
        ]
    solutions[0].attrs["seed"] = seed
    fit, warning_messages = assemble_fit(solutions, exporter, rng)
    emit_warnings(warning_messages)
    return fit
