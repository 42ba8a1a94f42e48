"""Run several chains, in blocks of transitions."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..model.program import Model
from ..numerics.arrays import Array, as_default_float, draw_key
from ..numerics.compilation import bind_jax_config, compile_async, jit_program
from ..numerics.gaussian import MAX_DENSE_DIMENSION, GaussianApproximation
from ..numerics.progress import Progress, ignore_progress
from ..settings import DEFAULT_TARGET_ACCEPT
from ..target import Target, compile_terms_async, make_abstract_target
from .transitions import (
    Algorithm,
    Sampler,
    TransitionStats,
    Tuning,
    init_transition,
    run_transition,
)

_BLOCK_SIZE = 250
_MIN_NONSMOOTH_STEP = 0.1  # no smaller step is accepted more often where Ψ has jumps


def _run_chain(
    target: Target,
    tuning: Tuning,
    z: Array,
    dual_averaging_state: Array,
    key: Array,
    count: Array,
    is_adapting: Array,
    sampler: Sampler,
) -> tuple:
    """Up to `_BLOCK_SIZE` transitions, as rows of (log-density, *stats, *z, *gradient)."""
    state = init_transition(sampler, target, tuning, z)
    dual_averaging_state = jnp.where(
        jnp.isnan(dual_averaging_state), state.dual_averaging_state, dual_averaging_state
    )

    def advance(i: jax.Array, carry: tuple) -> tuple:
        state, stats = run_transition(sampler, target, tuning, carry[0], keys[i], is_adapting)
        scalars = jnp.stack([jnp.asarray(v, z.dtype) for v in (state.log_density, *stats)])
        return state, carry[1].at[i].set(jnp.concatenate([scalars, state.z, state.gradient]))

    keys = jax.random.wrap_key_data(key)
    rows = jnp.zeros((_BLOCK_SIZE, 1 + len(TransitionStats._fields) + 2 * len(z)), z.dtype)
    state, rows = jax.lax.fori_loop(
        0, count, advance, (state._replace(dual_averaging_state=dual_averaging_state), rows)
    )
    return state.z, state.dual_averaging_state, rows


def _run_block(target: Target, tuning: Tuning, chains: tuple, sampler: Sampler) -> tuple:
    """`chains` stacks the arguments of a group of chains, which share each pass over the data."""
    z, dual_averaging_state, keys, count, is_adapting = chains

    def advance(z: Array, dual_averaging_state: Array, keys: Array) -> tuple:
        return _run_chain(
            target, tuning, z, dual_averaging_state, keys, count[0], is_adapting[0], sampler
        )

    if len(z) == 1:
        return tuple(v[None] for v in advance(z[0], dual_averaging_state[0], keys[0]))
    return jax.vmap(advance)(z, dual_averaging_state, keys)


run_block = jit_program(_run_block, static=("sampler",), optimization_level=1)


def should_try_one_step_hmc(n: int, d: int) -> bool:
    """Whether there are enough data for one-step HMC to be worth a try."""
    return n >= max(2000, 100 * d)


class Draws(NamedTuple):
    """Arrays whose leading axes are chain and draw.

    A draw ends `thin` transitions. Their divergences and steps are summed in `stats`, and
    `tree_depth` is the largest of theirs.
    """

    theta: np.ndarray
    log_density: np.ndarray
    stats: TransitionStats
    z: np.ndarray
    gradient: np.ndarray
    tree_depth: np.ndarray
    thin: int

    @property
    def divergence_rate(self) -> float:
        """The share of the transitions that diverged."""
        return float(self.stats.diverging.mean()) / self.thin

    @property
    def flat_theta(self) -> np.ndarray:
        return self.theta.reshape(-1, self.theta.shape[-1])


class ChainState(NamedTuple):
    """The positions `theta` of some chains, and their shared tuning.

    `transition_cost` is that of a recent transition, in pointwise densities. `transition_count` is
    each chain's number of transitions so far.
    """

    sampler: Sampler
    approximation: GaussianApproximation
    theta: np.ndarray
    step_size: float
    target_accept: float
    transition_cost: float = np.inf
    transition_count: int = 0

    def switch_to_nuts(self) -> "ChainState":
        return self._replace(sampler=self.sampler._replace(algorithm=Algorithm.NUTS))


def init_chains(
    sampler: Sampler,
    approximation: GaussianApproximation,
    theta: np.ndarray,
    target_accept: float = DEFAULT_TARGET_ACCEPT,
) -> ChainState:
    """A small approximation is made dense, so that one program serves before and after adaptation."""
    if len(approximation.center) <= MAX_DENSE_DIMENSION:
        approximation = approximation.to_dense()
    step_size = 2.5 if sampler.algorithm is Algorithm.SLICE else 0.5
    return ChainState(sampler, approximation, theta, step_size, target_accept)


def make_tuning(chains: ChainState, target: Target) -> Tuning:
    min_step = _MIN_NONSMOOTH_STEP if target.has_parameter_dependent_competitor else 0
    scalars = map(as_default_float, (chains.step_size, chains.target_accept, min_step))
    return Tuning(chains.approximation.to_default_float(), *scalars)


def _make_block_arguments(
    sampler: Sampler, states: list, count: int, is_adapting: bool, rng: np.random.Generator
) -> list[tuple]:
    """The arguments to `run_block` of each group of chains, from each chain's (z, dual averaging state).

    A state of None starts afresh. One-step HMC runs its chains in pairs; under the other
    algorithms one chain would wait for the other.
    """
    arguments = [
        (
            as_default_float(z),
            as_default_float(
                np.full(5, np.nan) if dual_averaging_state is None else dual_averaging_state
            ),
            draw_key(rng, _BLOCK_SIZE),
            np.int32(count),
            np.asarray(is_adapting),
        )
        for z, dual_averaging_state in states
    ]
    size = 2 if sampler.algorithm is Algorithm.HMC and len(arguments) % 2 == 0 else 1
    groups = [arguments[i : i + size] for i in range(0, len(arguments), size)]
    return [tuple(map(np.stack, zip(*group, strict=True))) for group in groups]


def compile_sampler_async(model: Model, chain_count: int, sampler: Sampler) -> Callable[[], object]:
    """Compile the sampler for the usual target while the pilot runs. The result waits for that."""
    d = model.layout.dimension
    if model.layout.has_finite_state_space or model.mesh or d > MAX_DENSE_DIMENSION:
        return lambda: None
    chains = init_chains(
        sampler, GaussianApproximation(np.zeros(d), np.ones(d)), np.zeros((chain_count, d))
    )
    target, states = make_abstract_target(model), [(z, None) for z in chains.theta]
    arguments = _make_block_arguments(sampler, states, 0, False, np.random.default_rng(0))[0]
    compile_terms_async(target)  # the compiler's queue is in order, so one wait serves both
    return compile_async(run_block, target, make_tuning(chains, target), arguments, sampler=sampler)


def _unpack_draws(transitions: np.ndarray, approximation: GaussianApproximation) -> Draws:
    """From the rows of `_run_chain`, with the axes (chain, draw, transition of that draw, column)."""
    scalars, vectors = np.split(transitions, [1 + len(TransitionStats._fields)], -1)
    log_density, *columns = np.moveaxis(scalars, -1, 0)
    transition_stats = TransitionStats(*columns)
    stats = TransitionStats(*(column[..., -1] for column in columns))._replace(
        acceptance_rate=transition_stats.acceptance_rate.mean(-1),
        diverging=transition_stats.diverging.sum(-1),
        n_steps=transition_stats.n_steps.sum(-1),
    )
    z, gradient = np.split(vectors[:, :, -1].astype(float), 2, -1)
    depth, thin = np.frexp(transition_stats.n_steps.max(-1))[1].astype(int), transitions.shape[2]
    return Draws(approximation.to_theta(z), log_density[..., -1], stats, z, gradient, depth, thin)


def run_chains(
    chains: ChainState,
    target: Target,
    count: int,
    rng: np.random.Generator,
    progress: Progress = ignore_progress,
    *,
    is_adapting: bool = False,
    thin: int = 1,
) -> tuple[ChainState, Draws]:
    """Advance every chain by `count` draws of `thin` transitions, each group in a thread."""
    tuning, sampler, row_count = (
        make_tuning(chains, target),
        chains.sampler,
        len(target.contrast.weights),
    )

    @bind_jax_config
    def advance(arguments: tuple) -> tuple:
        return jax.device_get(run_block(target, tuning, arguments, sampler=sampler))

    states: list = [(z, None) for z in chains.approximation.to_z(chains.theta)]
    # An empty block compiles the program once, and not in every thread.
    advance(_make_block_arguments(sampler, states, 0, is_adapting, rng)[0])
    block_size, blocks = int(np.clip(2e7 // row_count, 10, _BLOCK_SIZE)), []
    with ThreadPoolExecutor(1 if target.mesh else min(len(states), os.cpu_count() or 1)) as pool:
        for start in range(0, count * thin, block_size):
            size = min(block_size, count * thin - start)
            groups = pool.map(
                advance, _make_block_arguments(sampler, states, size, is_adapting, rng)
            )
            results = [result for group in groups for result in zip(*group, strict=True)]
            states = [(z, dual_averaging_state) for z, dual_averaging_state, _ in results]
            blocks.append(np.stack([rows[:size] for _, _, rows in results]))
            progress(size * len(states) // thin)
    transitions = np.concatenate(blocks, 1).reshape(len(states), count, thin, -1)
    draws = _unpack_draws(transitions, chains.approximation)
    if is_adapting:
        step_size = np.exp(
            np.median([dual_averaging_state[1] for _, dual_averaging_state in states])
        )
        chains = chains._replace(step_size=float(step_size.clip(max(tuning.min_step, 1e-30), 100)))
    return chains._replace(
        theta=draws.theta[:, -1],
        transition_cost=float(draws.stats.n_steps.mean()) / thin * row_count,
        transition_count=chains.transition_count + count * thin,
    ), draws
