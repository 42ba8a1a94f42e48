"""Small models and fixed data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro import factor, sample
from scipy import stats

import rhobayes_numpyro as rb
from tests.support.reference import make_midpoint_quantiles


def known_scale_model(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 2)), 1), obs=y)


def uniform_model(y=None):
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("t", dist.Pareto(0.5, 1))), obs=y)


def shift_distribution(base, theta):
    return dist.TransformedDistribution(base, dist.transforms.AffineTransform(theta, 1.0))


INDEX = np.arange(100)

X, NOISE = np.random.default_rng(0).normal(size=(2, 100))


def line_model(x, y=None, offset=0.0):
    a, b = (numpyro.sample(name, dist.Normal(0, 10)) for name in "ab")
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(a + b * x + offset, sigma), obs=y)


def make_polynomial_model(degree):
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 5).expand([degree + 1]))
        numpyro.sample(
            "y", dist.Normal(jnp.polyval(b, x), numpyro.sample("sigma", dist.HalfNormal(5))), obs=y
        )

    return model


def make_exponential_family(m, bound=10.0):
    """Section 8.3 of Baraud and Birgé on [0, 1], with cosines as the statistics T_1 to T_m."""

    def model(y):
        theta = numpyro.sample("theta", dist.Uniform(-bound, bound).expand([m]))

        def compute_exponent(x):
            return jnp.cos(jnp.pi * x[:, None] * jnp.arange(1, m + 1)) @ theta

        with rb.robust():
            numpyro.factor(
                "y",
                compute_exponent(y)
                - logsumexp(compute_exponent((jnp.arange(256) + 0.5) / 256), b=1 / 256),
            )

    return model


CONTAMINATED_Y = np.r_[stats.norm.ppf(make_midpoint_quantiles(95)), [8] * 5]


def doubled_model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    numpyro.deterministic("twice", 2 * mu)
    numpyro.sample("y", dist.Normal(mu), obs=y)


def shifted_gamma_model(y, shape=0.5, log_prior=None):
    theta = sample("theta", dist.Uniform(-1, 1))
    if log_prior:
        factor("prior", log_prior(theta))
    sample("y", shift_distribution(dist.Gamma(shape), theta), obs=y)
