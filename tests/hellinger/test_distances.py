import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import rhobayes_numpyro as rb

CONTINUOUS = [
    (dist.Normal(0, 1), dist.Normal(1, 2), stats.norm(), stats.norm(1, 2)),
    (dist.Gamma(2, 3), dist.Exponential(1), stats.gamma(2, scale=1 / 3), stats.expon()),
    (dist.Beta(2, 3), dist.Beta(4, 1), stats.beta(2, 3), stats.beta(4, 1)),
    (dist.Uniform(0, 1), dist.Uniform(0, 2), stats.uniform(), stats.uniform(0, 2)),
    (
        dist.LogNormal(0, 0.5),
        dist.LogNormal(0.5, 0.25),
        stats.lognorm(0.5),
        stats.lognorm(0.25, scale=np.exp(0.5)),
    ),
    (dist.Laplace(1, 2), dist.Cauchy(0, 1), stats.laplace(1, 2), stats.cauchy()),
    (dist.Gamma(0.5), dist.Normal(0, 1), stats.gamma(0.5), stats.norm()),
]


@pytest.mark.parametrize(("p", "q", "a", "b"), CONTINUOUS)
def test_scalars_match_quadrature(p, q, a, b):
    def integrate_density(f):
        return sum(integrate.quad(f, *ends)[0] for ends in ((-np.inf, 0), (0, 1), (1, np.inf)))

    affinity = integrate_density(lambda x: np.sqrt(a.pdf(x) * b.pdf(x)))
    assert rb.affinity(p, q) == pytest.approx(affinity, abs=1e-6)
    assert rb.hellinger(q, p) == pytest.approx(np.sqrt(1 - affinity), abs=1e-6)
    assert rb.kl(p, q) == pytest.approx(
        integrate_density(lambda x: a.pdf(x) and a.pdf(x) * (a.logpdf(x) - b.logpdf(x))), abs=1e-4
    )


@pytest.mark.parametrize(
    ("p", "q", "a", "b"),
    [
        (dist.Poisson(3), dist.Poisson(5), stats.poisson(3), stats.poisson(5)),
        (dist.Binomial(10, 0.25), dist.Poisson(3), stats.binom(10, 0.25), stats.poisson(3)),
        (
            dist.Bernoulli(0.25),
            dist.Bernoulli(logits=0.0),
            stats.bernoulli(0.25),
            stats.bernoulli(0.5),
        ),
    ],
)
def test_counts_match_summation(p, q, a, b):
    k = np.arange(100)
    assert rb.affinity(p, q) == pytest.approx(np.sqrt(a.pmf(k) * b.pmf(k)).sum(), abs=1e-6)


def test_monte_carlo_is_within_its_error_of_the_closed_form():
    p, exact = dist.MultivariateNormal(np.zeros(2), np.eye(2)), np.sqrt(-np.expm1(-2 / 8))
    assert rb.hellinger(p, dist.MultivariateNormal(np.ones(2), np.eye(2))) == pytest.approx(exact)
    h, error = rb.hellinger(p, dist.Normal(np.ones(2)).to_event(1), return_error=True)
    assert abs(h - exact) < 4 * error < 0.01


def test_batches_and_singular_pairs():
    np.testing.assert_allclose(
        rb.hellinger(dist.Laplace(np.array([0.0, 1e4])), dist.Laplace()), [0, 1], atol=1e-5
    )
    assert rb.hellinger(dist.Poisson(1), dist.Normal()) == 1
    assert rb.kl(dist.Uniform(0, 2), dist.Uniform(0, 1)) == np.inf


def rare(far):
    return dist.MixtureSameFamily(
        dist.Categorical(np.array([0.999, 0.001])), dist.Normal(np.array([0.0, far]))
    )


@pytest.mark.parametrize(
    ("p", "q", "affinity", "divergence"),
    [
        (rare(1000), dist.Normal(), 0.999**0.5, 500 - stats.entropy([0.999, 0.001])),
        (
            *(dist.ZeroInflatedPoisson(0.999, rate) for rate in (1000.0, 2000.0)),
            0.999,
            1 - np.log(2),
        ),
        (
            *(dist.Categorical(np.full(k, 1 / k)) for k in (2, 3)),
            2 / 6**0.5,
            np.log(1.5),
        ),
    ],
)
def test_rare_components_and_unequal_supports(p, q, affinity, divergence):
    assert rb.affinity(p, q) == pytest.approx(affinity, abs=1e-6)
    assert rb.kl(p, q) == pytest.approx(divergence, rel=1e-5)


def test_divergent_and_approximate_kl():
    assert rb.kl(dist.Cauchy(), dist.Laplace()) == rb.kl(dist.StudentT(2), dist.Normal()) == np.inf
    x = np.sqrt(1 - (1 - (np.arange(100_000) + 0.5) / 100_000) ** 2)  # Kumaraswamy's quantiles
    assert rb.kl(dist.Kumaraswamy(2, 0.5), dist.Beta(2, 3)) == pytest.approx(
        np.mean(np.log(x / np.sqrt(1 - x**2)) - stats.beta.logpdf(x, 2, 3)), rel=1e-3
    )


def test_mass_next_to_a_pole_is_accounted_for():
    p, q = dist.Beta(0.1, 0.1), dist.Uniform()
    assert rb.hellinger(p, q) == pytest.approx(rb.hellinger(p, dist.Beta(1, 1)), abs=1e-5)
    with pytest.warns(rb.RhoWarning, match="too near a pole"):
        assert rb.kl(p, q, return_error=True)[1] == np.inf
    with pytest.raises(rb.ModelError, match="Delta"):
        rb.hellinger(dist.Delta(0.0), q)
