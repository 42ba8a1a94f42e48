import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from rhobayes_numpyro.model.density import log_density
from tests.support.models import shift_distribution

Y = np.array([-1.0, 0.0, 0.25, 0.5, 3.0])
CASES = {
    "uniform": (lambda t: dist.Uniform(0, t), stats.uniform(0, 0.5).logpdf),
    "pareto": (lambda t: dist.Pareto(t, 2.0), stats.pareto(2, scale=0.5).logpdf),
    "exponential": (lambda t: dist.Exponential(t), stats.expon(scale=2).logpdf),
    "shifted exponential": (
        lambda t: shift_distribution(dist.Exponential(1.0), t),
        stats.expon(0.5).logpdf,
    ),
    "shifted gamma": (
        lambda t: shift_distribution(dist.Gamma(0.5), t),
        stats.gamma(0.5, 0.5).logpdf,
    ),
    "lognormal": (lambda t: dist.LogNormal(0, t), stats.lognorm(0.5).logpdf),
    "poisson": (lambda t: dist.Poisson(t), stats.poisson(0.5).logpmf),
    "mixture": (
        lambda t: dist.MixtureGeneral(
            dist.Categorical(np.ones(2) / 2), [dist.Uniform(0, t), dist.Uniform(0, 1)]
        ),
        lambda y: (
            np.logaddexp(stats.uniform(0, 0.5).logpdf(y), stats.uniform.logpdf(y)) - np.log(2)
        ),
    ),
}


@pytest.mark.parametrize("validation", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_densities_are_right_on_and_outside_the_support(name, validation):
    make, expected = CASES[name]
    with numpyro.validation_enabled(validation):
        found = jax.jit(lambda t: log_density(make(t), Y))(0.5)
    np.testing.assert_allclose(found, expected(Y), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [lambda t: shift_distribution(dist.Weibull(1.0, 1.5), t), lambda t: dist.LogNormal(0, t)],
)
def test_a_value_outside_the_support_has_zero_gradient(make):
    assert jax.grad(lambda t: jax.numpy.exp(log_density(make(t), -1.0)))(0.5) == 0


@pytest.mark.parametrize("rate", [1e-6, 0.3, 49.5, 1e3, 1e6])
def test_poisson_is_accurate_in_float32_at_any_count(rate):
    counts = np.r_[0, 1, 50, stats.poisson(rate).ppf([0.01, 0.5, 0.99])]
    found = log_density(dist.Poisson(rate), counts)
    np.testing.assert_allclose(found, stats.poisson(rate).logpmf(counts), rtol=1e-4, atol=1e-3)


def test_a_value_on_a_pole_has_zero_density_unless_the_shape_is_one():
    shapes = np.array([0.5, 1.0, 2.0])
    assert log_density(dist.Gamma(0.5), 0.0) == log_density(dist.Weibull(1, 0.5), 0.0) == -np.inf
    np.testing.assert_allclose(
        log_density(dist.Beta(1, shapes), 1.0), [-np.inf, 0, -np.inf], atol=1e-5
    )
