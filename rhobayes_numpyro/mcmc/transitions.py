"""One transition of NumPyro's NUTS, of one-step HMC or of BlackJAX's slice sampler."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.hmc_util import (
    IntegratorState,
    build_tree,
    dual_averaging,
    euclidean_kinetic_energy,
)

from ..numerics.arrays import Array
from ..numerics.gaussian import GaussianApproximation
from ..target import Target
from .integrator import make_split_integrator

# Where a posterior is nearly Normal, one step of the split integrator gives a fresh draw. A turn by
# this angle leaves a lag-one correlation of cos(2) = −0.42 in z, and of 0.17 in z².
_HMC_ANGLE = 2.0
_MAX_STEP_SIZE = 1.25


class Algorithm(StrEnum):
    """The values are stored in fits."""

    NUTS = "nuts"
    HMC = "hmc"  # trajectories of one step
    SLICE = "slice"


class Sampler(NamedTuple):
    """The part of a sampler that is compiled in.

    `max_tree_depth` may be a pair, for the warm-up and for the draws.
    """

    algorithm: Algorithm
    max_tree_depth: int | tuple[int, int] = 10


class Tuning(NamedTuple):
    """`step_size` is a slice width for the slice sampler."""

    approximation: GaussianApproximation
    step_size: Array
    target_accept: Array
    min_step: Array


class TransitionState(NamedTuple):
    """`dual_averaging_state` begins with the log of the step size and its average."""

    z: jax.Array
    log_density: jax.Array
    gradient: jax.Array
    dual_averaging_state: jax.Array


class TransitionStats(NamedTuple):
    acceptance_rate: Array
    diverging: Array
    energy: Array
    n_steps: Array
    step_size: Array


def _make_log_density(target: Target, tuning: Tuning) -> Callable:
    return lambda z: target.log_density(tuning.approximation.to_theta(z))


def init_transition(
    sampler: Sampler, target: Target, tuning: Tuning, z: jax.Array
) -> TransitionState:
    log_density_fn = _make_log_density(target, tuning)
    if sampler.algorithm is Algorithm.SLICE:
        value, gradient = log_density_fn(z), jnp.zeros_like(z)
    else:
        value, gradient = jax.value_and_grad(log_density_fn)(z)
    log_step = jnp.log(tuning.step_size)
    return TransitionState(
        z, value, gradient, jnp.array([log_step, log_step, 0, 0, log_step + 0.7], z.dtype)
    )


def nuts_step(
    depth: int | tuple[Array, int],
    log_density_fn: Callable,
    state: TransitionState,
    key: Array,
    step_size: Array,
) -> tuple[TransitionState, TransitionStats]:
    # BlackJAX's trees are no faster, and NumPyro's take a depth for the warm-up, as its NUTS does.
    # The jitter keeps a trajectory from repeating a whole orbit, which would hide its U-turn.
    jitter = 0.8 + 0.4 * (jax.random.key_data(key)[0] / 2.0**32)
    step_size = (jitter * jnp.minimum(step_size, _MAX_STEP_SIZE)).astype(step_size.dtype)
    keys, mass = jax.random.split(key), jnp.ones_like(state.z)
    momentum = jax.random.normal(keys[0], state.z.shape)
    first = IntegratorState(state.z, momentum, -state.log_density, -state.gradient)
    tree = build_tree(
        make_split_integrator(log_density_fn),
        euclidean_kinetic_energy,
        first,
        mass,
        step_size,
        keys[1],
        max_tree_depth=depth,
    )
    moved = TransitionState(
        tree.z_proposal, -tree.z_proposal_pe, -tree.z_proposal_grad, state.dual_averaging_state
    )
    accepted = tree.sum_accept_probs / tree.num_proposals
    return moved, TransitionStats(
        accepted, tree.diverging, tree.z_proposal_energy, tree.num_proposals, step_size
    )


def hmc_step(
    log_density_fn: Callable, state: TransitionState, key: Array
) -> tuple[TransitionState, TransitionStats]:
    """A tree of depth one, which compiles in half the time without the code for deeper ones."""
    noise = jax.random.normal(key, (len(state.z) + 2,))
    first = IntegratorState(state.z, noise[2:], -state.log_density, -state.gradient)
    last = make_split_integrator(log_density_fn)(_HMC_ANGLE, None, first)
    before, after = (end.potential_energy + end.r @ end.r / 2 for end in (first, last))
    energy_error = jnp.nan_to_num(after - before, nan=jnp.inf)
    # Half a χ² on two degrees of freedom is −log U.
    accept = energy_error < noise[:2] @ noise[:2] / 2
    moved = TransitionState(
        last.z, -last.potential_energy, -last.z_grad, state.dual_averaging_state
    )
    stats = TransitionStats(
        jnp.exp(-jnp.maximum(energy_error, 0)),
        energy_error > 1000,
        jnp.where(accept, after, before),
        1,
        _HMC_ANGLE,
    )
    return jax.tree.map(lambda new, old: jnp.where(accept, new, old), moved, state), stats


def slice_step(
    log_density_fn: Callable, state: TransitionState, key: Array, step_size: Array
) -> tuple[TransitionState, TransitionStats]:
    # Importing BlackJAX starts JAX's backend, after which users cannot set their device count. It
    # also makes arrays, which must not belong to the present trace.
    with jax.core.eval_context():
        from blackjax.mcmc import slice as slices

    kernel = slices.build_coordinate_kernel(
        slices.stepping_out,
        coordinate_order=slices.fixed_order,
        initial_widths=step_size,
        max_expansions=32,
    )
    (z, value), info = kernel(key, slices.SliceState(state.z, state.log_density), log_density_fn)
    steps = info.num_expansions + info.num_shrink
    # A good width needs as many expansions as it has rejected points.
    expansion_fraction = (info.num_expansions + 0.5) / (steps - len(z) + 1.0)
    return state._replace(z=z, log_density=value), TransitionStats(
        expansion_fraction, False, -value, steps, step_size
    )


def run_transition(
    sampler: Sampler,
    target: Target,
    tuning: Tuning,
    state: TransitionState,
    key: Array,
    is_adapting: Array,
) -> tuple[TransitionState, TransitionStats]:
    """One draw. The step size or width changes only while `is_adapting`."""
    old = state.dual_averaging_state
    step_size = jnp.exp(jnp.where(is_adapting, old[0], old[1]))
    step_size = jnp.maximum(step_size, tuning.min_step)
    log_density_fn, depth, target_rate = (
        _make_log_density(target, tuning),
        sampler.max_tree_depth,
        tuning.target_accept,
    )
    if sampler.algorithm is Algorithm.HMC:
        return hmc_step(log_density_fn, state, key)
    # For a pair of depths, NumPyro takes the present limit and the largest.
    limit = (jnp.where(is_adapting, *depth), max(depth)) if isinstance(depth, tuple) else depth
    if sampler.algorithm is Algorithm.SLICE:
        (state, stats), target_rate = slice_step(log_density_fn, state, key, step_size), 0.5
    else:
        state, stats = nuts_step(limit, log_density_fn, state, key, step_size)
    new = dual_averaging(gamma=0.1)[1](target_rate - stats.acceptance_rate, tuple(old))
    return state._replace(dual_averaging_state=jnp.where(is_adapting, jnp.stack(new), old)), stats
