"""The private names of NumPyro that the package reads."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan

from rhobayes_numpyro.model.numpyro_private import (
    disable_validation,
    get_own_mask,
    get_scan_index,
    get_validation_state,
    is_stacked_by_scan,
    track_dependencies,
)


def test_a_masked_distribution_holds_its_own_mask():
    inner, outer = np.array([True, False, True]), np.array([False, True, True])
    fn = dist.Normal(np.zeros(3)).mask(inner).mask(outer)
    np.testing.assert_array_equal(get_own_mask(fn), outer)


def test_validation_is_disabled_on_a_copy():
    fn = dist.Exponential(1.0, validate_args=True)
    assert disable_validation(fn).log_prob(-1.0) == 1
    assert list(get_validation_state(fn).values()) == [True]


def test_scan_marks_its_iterations_and_its_stacked_site():
    def step(carry, _):
        return carry, numpyro.sample("x", dist.Normal())

    def substitute_index(site):
        index = get_scan_index(site) if site["type"] == "sample" else None
        return None if index is None else jnp.asarray(index, float)

    with (
        handlers.trace() as trace,
        handlers.seed(rng_seed=0),
        handlers.substitute(substitute_fn=substitute_index),
    ):
        scan(step, 0.0, None, length=3)
        numpyro.sample("y", dist.Normal())
    np.testing.assert_array_equal(trace["x"]["value"], [0, 1, 2])
    assert is_stacked_by_scan(trace["x"]) and not is_stacked_by_scan(trace["y"])


def test_dependencies_are_tracked_through_a_jaxpr():
    jaxpr = jax.make_jaxpr(lambda a, b: (a * b, jnp.exp(b)))(1.0, 2.0).jaxpr
    assert list(track_dependencies(jaxpr, [frozenset("a"), frozenset("b")])) == [{"a", "b"}, {"b"}]
