"""The split integrator, and the parts of NumPyro's NUTS that run it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer.hmc_util import IntegratorState
from scipy import stats

from rhobayes_numpyro.mcmc.integrator import make_split_integrator
from rhobayes_numpyro.mcmc.transitions import TransitionState, hmc_step, nuts_step

DIMENSION = 3
seeds, step_sizes = st.integers(0, 2**16), st.floats(0.01, 2.0)


def compute_skewed_log_density(z):
    return -jnp.sum(jnp.exp(z / 2) + z**2 / 4) + z[0] * z[1] / 5


def compute_normal_log_density(z):
    return -z @ z / 2


@jax.jit(static_argnums=0)
def integrate(log_density, point, step_size):
    """One step from `point`, which is the position followed by the momentum."""
    z, momentum = jnp.split(point, 2)
    start = IntegratorState(z, momentum, -log_density(z), -jax.grad(log_density)(z))
    end = make_split_integrator(log_density)(step_size, None, start)
    return jnp.concatenate([end.z, end.r])


def draw_point(seed):
    return np.random.default_rng(seed).normal(size=2 * DIMENSION)


@given(seeds, step_sizes)
def test_a_step_is_reversible(seed, step_size):
    point, flip = draw_point(seed), np.repeat([1, -1], DIMENSION)
    with jax.enable_x64(True):
        end = integrate(compute_skewed_log_density, point, step_size)
        back = integrate(compute_skewed_log_density, flip * end, step_size)
        np.testing.assert_allclose(flip * back, point, atol=1e-9)


@settings(max_examples=10)
@given(seeds, step_sizes)
def test_a_step_preserves_volume(seed, step_size):
    with jax.enable_x64(True):
        jacobian = jax.jacfwd(integrate, 1)(compute_skewed_log_density, draw_point(seed), step_size)
    assert np.linalg.det(jacobian) == pytest.approx(1, abs=1e-9)


@given(seeds, step_sizes)
def test_a_step_conserves_the_energy_of_a_standard_normal(seed, step_size):
    point = draw_point(seed)
    with jax.enable_x64(True):
        end = np.asarray(integrate(compute_normal_log_density, point, step_size))
    assert end @ end == pytest.approx(point @ point, abs=1e-9)


def run_nuts(log_density, state, key):
    return nuts_step(6, log_density, state, key, jnp.array(0.8))


@pytest.mark.parametrize("transition", [hmc_step, run_nuts])
def test_a_transition_leaves_its_target_invariant(transition):
    """Exact draws of a Gumbel distribution are still exact after one transition each."""

    def compute_log_density(z):
        return -jnp.sum(z + jnp.exp(-z))

    def advance(z, key):
        state = TransitionState(z, *jax.value_and_grad(compute_log_density)(z), jnp.zeros(5))
        return transition(compute_log_density, state, key)[0].z

    before = np.random.default_rng(0).gumbel(size=(20_000, 1)).astype(np.float32)
    after = jax.jit(jax.vmap(advance))(before, jax.random.split(jax.random.key(0), len(before)))
    assert np.mean(after != before) > 0.3
    assert stats.kstest(np.ravel(after), stats.gumbel_r.cdf).pvalue > 1e-4
