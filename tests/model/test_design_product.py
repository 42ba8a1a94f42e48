"""A tall design matrix is stored in both layouts, which must change no value or derivative."""

import jax
import numpy as np
import pytest
from scipy import stats

from rhobayes_numpyro.model.reader import read_structure
from tests.support import scenarios

ROW_COUNT = 2000


@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
@pytest.mark.parametrize("differentiate", [jax.jacrev, jax.jacfwd])
def test_densities_and_gradients_are_those_of_least_squares(convert, differentiate):
    X, y = scenarios.make_linear_case(np.random.default_rng(0), n=ROW_COUNT).data.values()
    model = read_structure(scenarios.linear_model, (convert(X), y), True).model
    assert (3, ROW_COUNT) in [array.shape for array in model.arrays]

    def compute_log_likelihood(theta):
        return (model.evaluate(theta)[1].sum(),) * 2

    thetas = np.array([[0.5, 1, -1, 2, 0], [0, 0, 0.3, 1, 0]])  # a, b and log σ
    gradients, values = jax.vmap(differentiate(compute_log_likelihood, has_aux=True))(thetas)
    residuals = y - thetas[:, :1] - thetas[:, 1:4] @ X.T
    np.testing.assert_allclose(values, stats.norm.logpdf(residuals).sum(1), rtol=1e-5)
    np.testing.assert_allclose(gradients[:, 1:4], residuals @ X, rtol=1e-4, atol=1e-2)
