import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rhobayes_numpyro.contrast import make_contrast
from tests.support import reference

extremes = st.sampled_from([-np.inf, np.inf, -1e30, -200.0, 200.0])
densities = arrays(np.float32, 8, elements=st.floats(-30, 10, width=32) | extremes.map(np.float32))
floors = arrays(np.float32, 8, elements=st.floats(-20, 0, width=32) | st.just(-np.inf))
weights = arrays(np.float32, 8, elements=st.floats(0, 3, width=32))


@given(densities, densities, floors, weights)
def test_sum_contrast_equals_the_oracle_and_has_a_finite_gradient(own, competitor, floor, w):
    contrast = make_contrast(w, floor)
    value, gradient = jax.value_and_grad(contrast.sum_contrast)(
        competitor, contrast.add_background(own)
    )
    assert value == pytest.approx(
        reference.compute_contrast(own.astype(float), competitor.astype(float), floor, w), abs=2e-4
    )
    assert np.isfinite(gradient).all()


@given(densities, densities, floors, weights)
def test_sum_contrast_is_antisymmetric_and_bounded(a, b, floor, w):
    contrast = make_contrast(w, floor)
    forward, back = (
        contrast.sum_contrast(a, contrast.add_background(b)),
        contrast.sum_contrast(b, contrast.add_background(a)),
    )
    assert forward == pytest.approx(-float(back), abs=2e-4)
    assert abs(forward) <= w.sum() + 1e-4


def test_gradient_equals_finite_differences(x64):
    rng = np.random.default_rng(0)
    l, other, floor = rng.normal(-3, 3, (3, 20))
    contrast = make_contrast(np.ones(20), floor)
    gradient = jax.grad(contrast.sum_contrast)(l, contrast.add_background(other))
    expected = [
        (
            reference.compute_contrast(other, l + h, floor)
            - reference.compute_contrast(other, l - h, floor)
        )
        / 2e-6
        for h in 1e-6 * np.eye(20)
    ]
    np.testing.assert_allclose(gradient, expected, atol=1e-7)
