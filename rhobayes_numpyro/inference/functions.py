"""The ρ-posterior as functions, and its point estimate."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from ..errors import emit_warnings
from ..model.consistency import select_parameter_values
from ..model.data import Data
from ..model.program import with_safe_derivatives
from ..model.reader import read_model
from ..numerics.arrays import as_default_float
from ..numerics.compilation import jit_program, limit_blas_threads
from ..numerics.solvers import DifferentialEvolution
from ..optimization.derivative_free import POPULATION_SIZE, draw_multiscale_points
from ..results.estimate import Estimate, compute_site_values
from ..settings import Rho, as_rho, require_rho
from ..supremum.candidates import CompetitorMethod
from ..supremum.competitor_search import compute_pointwise, find_best_competitor
from ..supremum.prepared import PreparedTarget, replace_own_candidates
from ..supremum.refinement import close_gap, make_search_rng
from ..target import Target, compute_terms
from .chain_sampling import choose_sampler, tune_target
from .evidence import estimate_log_mass
from .finite import enumerate_states
from .fit_warnings import list_target_warnings, list_tuned_warnings
from .prepare import prepare_target, prepare_targets, read_continuous_model


def _tune_and_warn(prepared: PreparedTarget, rng: np.random.Generator) -> PreparedTarget:
    if prepared.model_data.layout.has_finite_state_space:
        emit_warnings(list_target_warnings(prepared, [], 0.0))
        return prepared
    tuned = tune_target(prepared, choose_sampler(prepared), rng)
    emit_warnings(list_tuned_warnings(tuned))
    return tuned.prepared


@jit_program
def _compute_statistic(target: Target, values: dict[str, jax.Array]) -> jax.Array:
    model = target.model
    theta = model.unconstrain(model.trace_values(values))
    flat, unflatten = ravel_pytree(values)
    l = with_safe_derivatives(
        lambda model, x: model.compute_pointwise_at(unflatten(x)), model, flat
    )
    return target.compute_psi(theta, l)


def statistic(
    model: Callable, data: Data = None, rho: bool | Rho = True
) -> Callable[[Mapping], jax.Array]:
    """Ψ(X, t) as a function of the parameters.

    Under `competitor="auto"` it searches for the supremum at each call, wherever t is.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, or a `Rho`.

    Returns
    -------
    Callable
        A jittable, differentiable function from a dict of constrained parameters to Ψ.

    Raises
    ------
    ModelError
        If the model, the data or a setting cannot be fitted. The message gives the remedy.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> psi = rb.statistic(model, {"y": NEWCOMB})
    >>> bool(psi({"mu": 28, "sigma": 5}) < psi({"mu": 20, "sigma": 5}))
    True
    """
    rho_settings = require_rho(rho, "statistic")
    prepared = prepare_target(read_model(model, data), rho_settings)
    if rho_settings.grid is None:
        prepared = _tune_and_warn(prepared, make_search_rng())
    if prepared.is_smooth and prepared.method in (
        CompetitorMethod.CANDIDATES,
        CompetitorMethod.AFFINE,
    ):
        candidates = replace(prepared.candidates, method=CompetitorMethod.ASCENT)
        prepared = replace_own_candidates(prepared, candidates)
    target, model_data = prepared.target, prepared.model_data

    def compute_psi(params: Mapping[str, ArrayLike]) -> jax.Array:
        values = select_parameter_values(model_data, dict(params), "the parameters", 0)
        return _compute_statistic(
            target, {name: jnp.asarray(v, float) for name, v in values.items()}
        )

    return compute_psi


class Potential(NamedTuple):
    """The first three fields follow NumPyro: `NUTS(potential_fn=...)` takes them as they are.

    Both functions take a dict of unconstrained values, like `init_params`. `inverse_mass_matrix` is
    the pilot's covariance, or its diagonal, over those values flattened in sorted order of name.
    """

    potential_fn: Callable[[dict], jax.Array]
    init_params: dict[str, jax.Array]
    postprocess_fn: Callable[[dict], dict]
    inverse_mass_matrix: np.ndarray
    sup_gap: float


@jit_program
def _compute_log_density(target: Target, theta: jax.Array) -> jax.Array:
    return target.log_density(theta)


def potential(model: Callable, data: Data = None, rho: bool | Rho = True) -> Potential:
    """β Ψ − log prior on the unconstrained scale, for another sampler.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, False for the ordinary posterior, or a `Rho`.

    Returns
    -------
    Potential
        With several solutions it is that of their mixture, and the start is at the most probable
        one.

    Raises
    ------
    ModelError
        As for `sample`, and if every parameter is discrete.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> sorted(rb.potential(model, {"y": NEWCOMB}).init_params)
    ['mu', 'sigma']
    """
    rho_settings = as_rho(rho)
    model_data = read_continuous_model(model, data, rho_settings, "potential")
    prepared, *others = prepare_targets(model_data, rho_settings)
    prepared = _tune_and_warn(prepared, make_search_rng())
    others = [tune_target(one, choose_sampler(one), make_search_rng()).prepared for one in others]
    prepared_targets, target = [prepared, *others], prepared.target
    inverses = [jax.tree.map(as_default_float, one.adjustment.invert()) for one in prepared_targets]
    offsets = (
        [np.log(one.probability) - estimate_log_mass(one) for one in prepared_targets]
        if others
        else [0]
    )
    offsets = as_default_float(np.subtract(offsets, offsets[0]))

    def compute_potential(params: dict) -> jax.Array:
        log_densities = [
            _compute_log_density(one.target, inverse.transform_points(to_theta(params)))
            for one, inverse in zip(prepared_targets, inverses, strict=True)
        ]
        return -jax.nn.logsumexp(jnp.stack(log_densities) + offsets)

    def to_theta(params: dict) -> jax.Array:
        return target.model.join(params, "the parameters")

    approximation = prepared.adjustment.transform_approximation(prepared.approximation)
    return Potential(
        compute_potential,
        jax.device_put(model_data.model.split(as_default_float(approximation.center))),
        lambda params: compute_site_values(target.model, to_theta(params)),
        as_default_float(approximation.get_covariance(model_data.layout.sorted_order)),
        prepared.gap.mean,
    )


def _minimize_psi(prepared: PreparedTarget, rng: np.random.Generator) -> np.ndarray:
    model_data, candidates = prepared.model_data, prepared.candidates
    if model_data.layout.has_finite_state_space:
        thetas, values, _ = enumerate_states(prepared)
        return thetas[values.argmin()]
    # This competitor is penalised by the prior, and so is t.
    if prepared.method is CompetitorMethod.POSTERIOR:
        return prepared.approximation.center

    def compute_psi(thetas: np.ndarray) -> np.ndarray:
        return np.array([compute_terms(prepared.target, theta)[0] for theta in thetas])

    # In a regular model the estimator is its own best competitor, so best responses converge to it.
    iterates = [prepared.approximation.center, *prepared.other_modes]
    if prepared.is_smooth and candidates.rho.grid is None:
        for theta in list(iterates):
            for _ in range(6):
                theta = find_best_competitor(
                    candidates, compute_pointwise(model_data, theta), rng
                ).theta
                iterates.append(theta)
    pool = np.vstack(
        [
            *iterates,
            *candidates.points,
            draw_multiscale_points(prepared.approximation, rng),
            prepared.approximation.draw_points(rng, 64),
        ]
    )
    values = compute_psi(pool)
    if values.min() < 1e-4 and candidates.rho.grid is None:  # Ψ ≥ 0, so this is the minimum
        return pool[values.argmin()]
    population = pool[np.argsort(values)[:POPULATION_SIZE]]
    solver = DifferentialEvolution(100, rng)
    return solver.maximize(lambda thetas: -4 * compute_psi(thetas), population).theta


@limit_blas_threads
def estimate(model: Callable, data: Data = None, rho: bool | Rho = True) -> Estimate:
    """The ρ-estimator, which minimises Ψ(X, t).

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, or a `Rho`.

    Returns
    -------
    Estimate
        A dict by site, whose attribute `psi` is the minimum.

    Raises
    ------
    ModelError
        If the model, the data or a setting cannot be fitted. The message gives the remedy.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> round(float(rb.estimate(model, {"y": NEWCOMB})["mu"]))
    28
    """
    rng = make_search_rng()
    prepared = _tune_and_warn(
        prepare_target(read_model(model, data), require_rho(rho, "estimate")), rng
    )

    def draw(prepared: PreparedTarget, _: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        theta = _minimize_psi(prepared, rng)
        return None if prepared.method is CompetitorMethod.POSTERIOR else theta[None], theta

    prepared, theta = close_gap(prepared, draw, prepared.approximation.center, 5, rng)
    return Estimate(prepared.model_data.model, theta, compute_terms(prepared.target, theta)[0])
