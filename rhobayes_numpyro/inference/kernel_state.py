"""The state of a kernel for `numpyro.infer.MCMC`, and its pure transitions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ..mcmc.transitions import (
    Sampler,
    TransitionState,
    TransitionStats,
    Tuning,
    init_transition,
    run_transition,
)
from ..model.program import get_site_values
from ..numerics.arrays import Array
from ..numerics.compilation import jit_program
from ..numerics.gaussian import GaussianApproximation
from ..target import Target

_MAX_HALVINGS = 30


@jax.tree_util.register_pytree_node_class
class Position(dict):
    """The latent sites, unconstrained as in NUTS. `sites` holds what `MCMC` collects for them."""

    sites: dict[str, jax.Array]

    def tree_flatten(self) -> tuple[tuple, None]:
        return (dict(self), self.sites), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> "Position":
        position = cls(children[0])
        position.sites = children[1]
        return position


class AdaptState(NamedTuple):
    """`inverse_mass_matrix` is keyed by the sorted names of the sites that it covers, as in NUTS."""

    step_size: Array
    inverse_mass_matrix: dict[tuple[str, ...], Array]


class TunedSolution(NamedTuple):
    """The target of one solution of the contamination model, with its tuning.

    `approximation` maps a chain's position to the adjusted θ that is reported, and `inverse_factor` inverts
    its factor. A chain starts where the log-density is above `min_log_density`,
    by default at one of `starts`.
    """

    target: Target
    tuning: Tuning
    approximation: GaussianApproximation
    inverse_factor: Array
    inverse_mass_matrix: dict[tuple[str, ...], Array]
    starts: Array
    min_log_density: Array


class SharedState(NamedTuple):
    """What all chains share. `fingerprint` identifies the model and its data.

    A chain advances on every solution, and each draw is that of one, chosen by `probabilities`.
    """

    solutions: tuple[TunedSolution, ...]
    probabilities: Array
    adapts_step_size: Array
    num_warmup: Array | None
    fingerprint: Array | None

    @property
    def mesh(self) -> Mesh | None:
        return self.solutions[0].target.mesh


@jax.tree_util.register_static
class ResumedMarker:
    """Stands for `SharedState` in a state from an earlier run, whose data may not be this run's.

    Each instance is distinct, so `MCMC` traces its loop again, on the kernel's present target.
    """


class _RhoStateFields(NamedTuple):
    i: jax.Array
    z: Position
    z_grad: dict[str, jax.Array]
    potential_energy: jax.Array
    energy: jax.Array
    r: None
    trajectory_length: None
    num_steps: jax.Array
    accept_prob: jax.Array
    mean_accept_prob: jax.Array
    diverging: jax.Array
    adapt_state: AdaptState
    rng_key: jax.Array
    psi: jax.Array
    step_size: jax.Array
    fingerprint: Array | None
    transition_states: tuple[TransitionState, ...]
    shared: SharedState | ResumedMarker | None


class RhoState(_RhoStateFields):
    """The fields of NUTS's state, with `psi` and `step_size`. Each can be one of `extra_fields`.

    The target travels in the state, so that a loop compiled for one data set is right for the next.
    """

    __slots__ = ()

    def _replace(self, **fields: Any) -> "RhoState":  # type: ignore[override]
        """`MCMC` resumes from `post_warmup_state` by replacing its key and nothing else."""
        if fields.keys() == {"rng_key"}:
            fields["shared"] = ResumedMarker()
        return RhoState(**self._asdict() | fields)

    def __reduce__(self) -> tuple:
        return RhoState, tuple(self._replace(shared=ResumedMarker()))


def _make_state(
    solution: TunedSolution,
    transition_state: TransitionState,
    stats: TransitionStats,
    i: Array,
    mean_accept_prob: Array,
    keys: jax.Array,
) -> RhoState:
    model, theta = solution.target.model, solution.approximation.to_theta(transition_state.z)
    sites, trace = get_site_values(model, theta, keys[0]), model.trace(theta, keys[0])
    drawn = {name: value for name, value in sites.items() if trace[name]["type"] == "sample"}
    inverse = solution.inverse_factor
    gradient = (
        transition_state.gradient @ inverse
        if inverse.ndim == 2
        else transition_state.gradient * inverse
    )
    step_size = jnp.asarray(stats.step_size, float)
    log_prior = model.evaluate(solution.tuning.approximation.to_theta(transition_state.z))[0]
    return RhoState(
        i=jnp.asarray(i, int),
        z=Position.tree_unflatten(None, (drawn | model.split(theta), sites)),
        z_grad=model.split(-gradient),
        potential_energy=-transition_state.log_density,
        energy=jnp.asarray(stats.energy, float),
        r=None,
        trajectory_length=None,
        num_steps=jnp.asarray(stats.n_steps, int),
        accept_prob=jnp.asarray(stats.acceptance_rate, float),
        mean_accept_prob=jnp.asarray(mean_accept_prob, float),
        diverging=jnp.asarray(stats.diverging, bool),
        adapt_state=AdaptState(
            jnp.exp(transition_state.dual_averaging_state[1]), solution.inverse_mass_matrix
        ),
        rng_key=keys[1],
        psi=(log_prior - transition_state.log_density) / solution.target.beta,
        step_size=step_size,
        fingerprint=None,
        transition_states=(transition_state,),
        shared=None,
    )


def _select_state(shared: SharedState, states: list[RhoState], key: jax.Array) -> RhoState:
    """One of the solutions' states, with the positions of them all."""
    index = (
        jnp.sum(jax.random.uniform(key) > shared.probabilities.cumsum()[:-1]) if states[1:] else 0
    )
    chosen = jax.tree.map(lambda *values: jnp.stack(values)[index], *states)
    transition_states = tuple(state.transition_states[0] for state in states)
    return chosen._replace(
        transition_states=transition_states, fingerprint=jnp.asarray(shared.fingerprint)
    )


def _approach_center(solution: TunedSolution, theta: jax.Array) -> jax.Array:
    """Whiten θ, then halve it until the log-density exceeds `min_log_density`."""
    approximation, inverse = solution.tuning.approximation, solution.inverse_factor

    def is_far(carry: tuple) -> jax.Array:
        is_near = (
            solution.target.log_density(approximation.to_theta(carry[0])) > solution.min_log_density
        )
        return ~is_near & (carry[1] < _MAX_HALVINGS)

    offset = theta - solution.approximation.center
    z = inverse @ offset if inverse.ndim == 2 else inverse * offset
    return jax.lax.while_loop(is_far, lambda carry: (carry[0] / 2, carry[1] + 1), (z, 0))[0]


@functools.partial(jit_program, static=("sampler",))
def start_chain(
    shared: SharedState, key: jax.Array, theta: Array | None, sampler: Sampler
) -> RhoState:
    """The first state, near `theta` unless that is None."""
    keys, states = jax.random.split(key, 4), []
    for solution in shared.solutions:
        if theta is None:
            z = solution.starts[jax.random.key_data(keys[2])[0] % len(solution.starts)]
        else:
            z = _approach_center(solution, theta)
        transition_state = init_transition(sampler, solution.target, solution.tuning, z)
        stats = TransitionStats(0, 0, -transition_state.log_density, 0, solution.tuning.step_size)
        states.append(_make_state(solution, transition_state, stats, 0, 0, keys))
    return _select_state(shared, states, keys[3])


@functools.partial(jit_program, static=("sampler",))
def advance_chain(shared: SharedState, state: RhoState, sampler: Sampler) -> RhoState:
    keys, is_warmup = jax.random.split(state.rng_key, 4), state.i < shared.num_warmup
    count, states = jnp.where(is_warmup, state.i, state.i - shared.num_warmup) + 1, []
    for solution, old in zip(shared.solutions, state.transition_states, strict=True):
        transition_state, stats = run_transition(
            sampler, solution.target, solution.tuning, old, keys[2], is_warmup
        )
        transition_state = transition_state._replace(
            dual_averaging_state=jnp.where(
                shared.adapts_step_size,
                transition_state.dual_averaging_state,
                old.dual_averaging_state,
            )
        )
        mean_accept_prob = (
            state.mean_accept_prob + (stats.acceptance_rate - state.mean_accept_prob) / count
        )
        states.append(
            _make_state(solution, transition_state, stats, state.i + 1, mean_accept_prob, keys)
        )
    return _select_state(shared, states, keys[3])


def resume_chain(shared: SharedState, state: RhoState, sampler: Sampler) -> RhoState:
    """`advance_chain`, after a restart if the state is of other data: Ψ may be flat where it is."""

    def restart() -> RhoState:
        return start_chain(shared, state.rng_key, None, sampler=sampler)._replace(i=state.i)

    is_current = jnp.array_equal(state.fingerprint, shared.fingerprint)
    return advance_chain(shared, jax.lax.cond(is_current, lambda: state, restart), sampler=sampler)
