"""Kernels for `numpyro.infer.MCMC`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from ..errors import ModelError, emit_warnings
from ..mcmc.chains import ChainState, make_tuning
from ..mcmc.transitions import Algorithm, Sampler
from ..model.data import Arguments
from ..model.marginal import sum_out_labels
from ..model.program import Model, get_site_values
from ..model.reader import ModelData
from ..numerics.arrays import Array, as_default_float
from ..numerics.gaussian import GaussianApproximation
from ..settings import DEFAULT_TARGET_ACCEPT, NutsOptions, Rho, as_rho
from ..supremum.prepared import PreparedTarget
from ..supremum.refinement import make_search_rng
from ..target import compile_terms_async, make_abstract_target
from ..validation import check_positive
from .chain_sampling import (
    TunedTarget,
    choose_sampler,
    draw_initial_points,
    get_min_log_density,
    tune_target,
)
from .fit_warnings import list_gap_warnings, list_tuned_warnings
from .initialization import add_initial_points
from .kernel_state import (
    Position,
    ResumedMarker,
    RhoState,
    SharedState,
    TunedSolution,
    advance_chain,
    resume_chain,
    start_chain,
)
from .prepare import prepare_targets, read_continuous_model

_START_COUNT = 64


def _map_chains(function: Callable, key: jax.Array) -> Callable:
    return function if is_prng_key(key) else jax.vmap(function)


def _read_mass_matrix(model: Model, matrix: Array | Mapping) -> np.ndarray:
    """The factor in θ's order of an `inverse_mass_matrix` in any of the forms that NUTS takes."""
    positions = model.split(np.arange(model.layout.dimension))
    given = matrix if isinstance(matrix, Mapping) else {tuple(sorted(positions)): matrix}
    blocks = {names: np.asarray(block, float) for names, block in given.items()}
    is_dense = any(block.ndim == 2 for block in blocks.values())
    factor = (np.eye if is_dense else np.ones)(model.layout.dimension)
    for names, block in blocks.items():
        indices = np.concatenate([positions.get(name, np.empty(0, int)).ravel() for name in names])
        is_shaped = block.shape in ((len(indices),), (len(indices),) * 2)
        if not (
            is_shaped and np.all((block if block.ndim == 1 else np.linalg.eigvalsh(block)) > 0)
        ):
            raise ModelError(
                f"inverse_mass_matrix has shape {block.shape} for sites {names}, which have "
                f"{len(indices)} elements. Give a positive vector or a positive definite matrix "
                "of that size."
            )
        if is_dense:
            square = block if block.ndim == 2 else np.diag(block)
            factor[np.ix_(indices, indices)] = np.linalg.cholesky(square)
        else:
            factor[indices] = np.sqrt(block)
    return factor


class _RhoKernel(MCMCKernel):
    """`init` fits the pilot, checks the supremum and adapts the approximation, once for all chains.

    MCMC's own warm-up then tunes the step size or the slice width.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")
    _algorithm: Algorithm

    def __init__(self, model: Callable, rho: bool | Rho, options: NutsOptions) -> None:
        self._model, self._rho, self._options = model, as_rho(rho), options
        self._step_size: float | None = None
        self._fixed_mass_matrix: Array | Mapping | None = None
        self._adapts_step_size, self._uses_forward_mode = True, False
        self._shared: SharedState | None = None
        self._sup_gap: float | None = None
        self._has_labels = False

    def __getstate__(self) -> dict[str, Any]:
        """The target holds JAX primitives, which do not pickle. The next run makes it again."""
        return vars(self) | {"_shared": None}

    @property
    def model(self) -> Callable:
        """The user's model, from which ArviZ takes the observed data and the log-likelihood."""
        if self._has_labels:
            return sum_out_labels(self._model, self._rho is not None)
        return self._model

    @property
    def sup_gap(self) -> float:
        """The mean gap of the last run's target, at the pilot's draws. NaN with `rho=False`."""
        if self._sup_gap is None:
            raise ModelError("sup_gap is known after MCMC.run; call that first.")
        return self._sup_gap

    def _get_shared(self) -> SharedState:
        if self._shared is None:
            raise ModelError("The kernel has no target yet. Call MCMC.run, or its init method.")
        return self._shared

    def _prepare(self, model_data: ModelData, fingerprint: np.ndarray) -> SharedState:
        if self._uses_forward_mode:  # safe derivatives are taken in forward mode
            model_data.enable_safe_derivatives()
        matrix = self._fixed_mass_matrix
        factor = None if matrix is None else _read_mass_matrix(model_data.model, matrix)
        model_data, points = add_initial_points(model_data, self._options.init_strategy)
        if self._rho is not None and self._rho.competitor == "auto":  # while the pilot is fitted
            compile_terms_async(make_abstract_target(model_data.model))
        prepared_targets = prepare_targets(model_data, self._rho)
        solutions, gaps = zip(
            *(
                self._tune_solution(one, factor, points, one is prepared_targets[0])
                for one in prepared_targets
            ),
            strict=True,
        )
        probabilities = as_default_float([prepared.probability for prepared in prepared_targets])
        self._sup_gap = float(probabilities @ gaps)
        self._has_labels = bool(model_data.layout.enumerated_latents)
        return SharedState(
            solutions, probabilities, np.asarray(self._adapts_step_size), None, fingerprint
        )

    def _apply_user_tuning(self, tuned: TunedTarget, factor: np.ndarray | None) -> ChainState:
        """The chains with the user's step size and with the `factor` of a fixed mass matrix."""
        prepared, chains = tuned.prepared, tuned.chains
        step_size = (
            1.0
            if prepared.is_nearly_gaussian and self._algorithm is Algorithm.NUTS
            else chains.step_size
        )
        if factor is not None:
            center = chains.approximation.center
            fixed = prepared.adjustment.invert().transform_approximation(
                GaussianApproximation(center, factor)
            )
            step_size *= min(1, np.min(chains.approximation.conditional_sd / fixed.sd))
            chains = chains._replace(approximation=fixed.move_to(center))
        return chains._replace(step_size=self._step_size or step_size)

    def _tune_solution(
        self,
        prepared: PreparedTarget,
        factor: np.ndarray | None,
        points: np.ndarray | None,
        is_first: bool,
    ) -> tuple[TunedSolution, float]:
        """Also returns the mean gap."""
        sampler = choose_sampler(prepared, self._algorithm, self._options.max_tree_depth)
        tuned = tune_target(
            prepared, sampler, rng := make_search_rng(), self._options.target_accept
        )
        prepared, chains = tuned.prepared, self._apply_user_tuning(tuned, factor)
        emit_warnings(list_tuned_warnings(tuned) if is_first else list_gap_warnings(prepared))
        self._sampler: Sampler = chains.sampler
        points = None if points is None else prepared.adjustment.invert().transform_points(points)
        starts = draw_initial_points(prepared, rng, _START_COUNT, points)
        adjusted = prepared.adjustment.transform_approximation(chains.approximation)
        layout = prepared.model_data.layout
        names = tuple(sorted(p.name for p in layout.parameters))
        solution = TunedSolution(
            target=prepared.target,
            tuning=make_tuning(chains, prepared.target),
            approximation=adjusted.to_default_float(),
            inverse_factor=as_default_float(adjusted.inverse_factor),
            inverse_mass_matrix={
                names: as_default_float(adjusted.get_covariance(layout.sorted_order))
            },
            starts=as_default_float(chains.approximation.to_z(starts)),
            min_log_density=as_default_float(get_min_log_density(prepared)),
        )
        return solution, prepared.gap.mean

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: dict | None,
        model_args: tuple,
        model_kwargs: dict,
    ) -> RhoState:
        if any(isinstance(v, jax.core.Tracer) for v in jax.tree.leaves((model_args, model_kwargs))):
            raise ModelError("The pilot needs concrete data. Call MCMC.run outside jit and vmap.")
        arguments, shared = Arguments(tuple(model_args), dict(model_kwargs or {})), self._shared
        with jax.core.eval_context():  # parallel chains call `init` under a trace
            model_data = read_continuous_model(
                self._model, arguments, self._rho, type(self).__name__
            )
            fingerprint = model_data.model.compute_fingerprint()
            if shared is None or not np.array_equal(shared.fingerprint, fingerprint):
                shared = self._prepare(model_data, fingerprint)
        self._shared = shared = shared._replace(num_warmup=np.int32(num_warmup))

        def start(key: jax.Array, params: dict | None) -> RhoState:
            theta = None if params is None else model_data.model.join(params, "init_params")
            return start_chain(shared, key, theta, sampler=self._sampler)

        return _map_chains(start, rng_key)(rng_key, init_params)._replace(shared=shared)

    def sample(self, state: RhoState, model_args: tuple, model_kwargs: dict) -> RhoState:
        is_resumed = isinstance(state.shared, ResumedMarker)
        shared = state.shared if isinstance(state.shared, SharedState) else self._get_shared()

        def advance(chain: RhoState) -> RhoState:
            if not is_resumed:
                return advance_chain(shared, chain, sampler=self._sampler)
            start = start_chain.eval_shape(shared, chain.rng_key, None, sampler=self._sampler)
            old, new = (jax.tree.map(jnp.shape, one.z.sites) for one in (chain, start))
            if old != new:
                raise ModelError(
                    f"post_warmup_state has sites of shapes {old}, but these data give {new}. Set "
                    "mcmc.post_warmup_state = None to warm up again."
                )
            return resume_chain(shared, chain, self._sampler)

        advanced = _map_chains(advance, state.rng_key)(state._replace(shared=None))
        return advanced._replace(shared=state.shared)

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict) -> Callable:
        def get_sites(z: dict[str, jax.Array]) -> dict[str, jax.Array]:
            if isinstance(z, Position):
                return z.sites
            model = self._get_shared().solutions[0].target.model
            return get_site_values(model, model.join(z, "the argument of postprocess_fn"), None)

        return get_sites

    def get_diagnostics_str(self, state: RhoState) -> str:
        return (
            f"{state.num_steps} steps of size {state.step_size:.2e}. "
            f"acc. prob={state.mean_accept_prob:.2f}"
        )


class RhoNUTS(_RhoKernel):
    """NUTS on the ρ-posterior, as a kernel for `numpyro.infer.MCMC`.

    The other arguments are those of `numpyro.infer.NUTS`. The mass matrix comes from the pilot. So
    `dense_mass`, `regularize_mass_matrix` and `find_heuristic_step_size` have no effect, nor has
    `inverse_mass_matrix` unless `adapt_mass_matrix` is False. As in NUTS, neither has
    `trajectory_length`.

    Parameters
    ----------
    model
        A NumPyro model.
    rho
        True for the default ρ-posterior, False for the ordinary posterior, or a `Rho`.

    Raises
    ------
    ModelError
        If a setting is invalid, or `potential_fn` or `kinetic_fn` is given.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> import jax, numpyro
    >>> mcmc = numpyro.infer.MCMC(rb.RhoNUTS(model), num_warmup=50, num_samples=500, progress_bar=False)
    >>> mcmc.run(jax.random.key(0), NEWCOMB)
    >>> round(float(mcmc.get_samples()["mu"].mean()))
    28
    """

    _algorithm = Algorithm.NUTS

    def __init__(
        self,
        model: Callable,
        rho: bool | Rho = True,
        *,
        potential_fn: None = None,
        kinetic_fn: None = None,
        step_size: float | None = None,
        inverse_mass_matrix: Array | Mapping | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        dense_mass: bool | list[tuple[str, ...]] = False,
        target_accept_prob: float = DEFAULT_TARGET_ACCEPT,
        trajectory_length: float | None = None,
        max_tree_depth: int | tuple[int, int] = 10,
        init_strategy: Callable | None = None,
        find_heuristic_step_size: bool = False,
        forward_mode_differentiation: bool = False,
        regularize_mass_matrix: bool = True,
    ) -> None:
        super().__init__(model, rho, NutsOptions(target_accept_prob, max_tree_depth, init_strategy))
        for name, value in (("potential_fn", potential_fn), ("kinetic_fn", kinetic_fn)):
            if value is not None:
                raise ModelError(
                    f"RhoNUTS makes its own {name}; got {value!r}. Pass a model, or give the result "
                    "of rhobayes_numpyro.potential to NUTS."
                )
        if step_size is not None:
            self._step_size = np.asarray(step_size).item()
            check_positive("step_size", self._step_size)
        self._fixed_mass_matrix = None if adapt_mass_matrix else inverse_mass_matrix
        self._adapts_step_size = bool(adapt_step_size)
        self._uses_forward_mode = bool(forward_mode_differentiation)
        self._max_tree_depth = self._options.max_sampling_depth  # ArviZ reads this name


class RhoSlice(_RhoKernel):
    """Slice sampling of the ρ-posterior, as a kernel for `numpyro.infer.MCMC`.

    Its directions are adapted before the first draw.

    Parameters
    ----------
    model
        A NumPyro model.
    rho
        True for the default ρ-posterior, False for the ordinary posterior, or a `Rho`.
    init_strategy
        As for `sample`.

    Raises
    ------
    ModelError
        If a setting is invalid.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> import jax, numpyro
    >>> mcmc = numpyro.infer.MCMC(rb.RhoSlice(model), num_warmup=50, num_samples=500, progress_bar=False)
    >>> mcmc.run(jax.random.key(0), NEWCOMB)
    >>> round(float(mcmc.get_samples()["mu"].mean()))
    28
    """

    _algorithm = Algorithm.SLICE

    def __init__(
        self, model: Callable, rho: bool | Rho = True, *, init_strategy: Callable | None = None
    ) -> None:
        super().__init__(model, rho, NutsOptions(init_strategy=init_strategy))
