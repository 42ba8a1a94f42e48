"""The integrator of the Hamiltonian samplers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpyro.infer.hmc_util import IntegratorState

from ..numerics.arrays import Array


def make_split_integrator(log_density_fn: Callable) -> Callable:
    """The split integrator of Shahbaba, Lan, Johnson and Neal (2014).

    The standard Normal part of the Hamiltonian is integrated exactly, as a rotation, and only the
    rest by kicks. So the step size is limited by how far from Normal the target is, not by d.
    """

    def step(
        step_size: Array, inverse_mass: Array | None, state: IntegratorState
    ) -> IntegratorState:
        z, momentum, _, gradient = state
        momentum = momentum - step_size / 2 * (gradient - z)
        cos, sin = jnp.cos(step_size), jnp.sin(step_size)
        z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
        energy, gradient = jax.value_and_grad(lambda z: -log_density_fn(z))(z)
        return IntegratorState(z, momentum - step_size / 2 * (gradient - z), energy, gradient)

    return step
