"""The quantile residuals against SciPy, and the outlier densities against quadrature."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

from rhobayes_numpyro.contamination import components
from rhobayes_numpyro.contamination.leverage import make_empty_covariates, measure_covariates
from rhobayes_numpyro.contamination.observations import describe_observations
from rhobayes_numpyro.contamination.residuals import compute_residuals
from rhobayes_numpyro.model.reader import read_model
from rhobayes_numpyro.optimization.likelihood import Likelihood
from rhobayes_numpyro.optimization.modes import find_regular_mode, list_initial_fits
from tests.support.models import line_model

CONTINUOUS = {
    "normal": (lambda t: dist.Normal(1, 2 * t), stats.norm(1, 2)),
    "lognormal": (lambda t: dist.LogNormal(1, t), stats.lognorm(1, scale=np.e)),
    "student": (lambda t: dist.StudentT(4, 1, 2 * t), stats.t(4, 1, 2)),
    "cauchy": (lambda t: dist.Cauchy(1, 2 * t), stats.cauchy(1, 2)),
    "laplace": (lambda t: dist.Laplace(1, 2 * t), stats.laplace(1, 2)),
    "logistic": (lambda t: dist.Logistic(1, 2 * t), stats.logistic(1, 2)),
    "gumbel": (lambda t: dist.Gumbel(1, 2 * t), stats.gumbel_r(1, 2)),
    "exponential": (lambda t: dist.Exponential(2 * t), stats.expon(scale=0.5)),
    "weibull": (lambda t: dist.Weibull(2 * t, 3), stats.weibull_min(3, scale=2)),
    "gamma": (lambda t: dist.Gamma(0.7, 2 * t), stats.gamma(0.7, scale=0.5)),
    "inverse gamma": (lambda t: dist.InverseGamma(3, 2 * t), stats.invgamma(3, scale=2)),
    "beta": (lambda t: dist.BetaProportion(0.25, 16 * t), stats.beta(4, 12)),
    "hurdle": (lambda t: dist.HurdleLogNormal(0.3, 1, t), stats.lognorm(1, scale=np.e)),
}
DISCRETE = {
    "poisson": (lambda t: dist.Poisson(6 * t), stats.poisson(6)),
    "negative binomial": (lambda t: dist.NegativeBinomial2(6 * t, 2), stats.nbinom(2, 0.25)),
    "binomial": (lambda t: dist.Binomial(12, t / 4), stats.binom(12, 0.25)),
    "bernoulli": (lambda t: dist.Bernoulli(t / 4), stats.bernoulli(0.25)),
    "categorical": (lambda t: dist.Categorical(t * np.ones(4) / 4), stats.randint(0, 4)),
}


def evaluate_site(make, y, direction=None):
    """The residuals of `y` at t = 1, and each component's density with a cluster at 3 ± 1."""

    def model(y):
        numpyro.sample("y", make(numpyro.sample("t", dist.LogNormal(0, 0.01))), obs=y)

    model_data = read_model(model, (y,))
    point = Likelihood(model_data, has_gradient=False).evaluate(np.zeros((1, 1)))
    observations = describe_observations(model_data, point.sites)
    observations = observations._replace(
        sites=[observations.sites[0]._replace(direction=direction)]
    )
    residuals = compute_residuals(observations, point)
    context = components.Context(observations, make_empty_covariates(len(y)))
    with np.errstate(all="ignore"):
        masses = components.compute_masses(context, residuals, np.array([3.0]), np.ones(1))
    return residuals, masses[0] / np.exp(residuals.log_width)


def compute_mass_between(low, high):
    """Of the two tails and the cluster, for z in (low, high)."""
    cluster = stats.norm(3, 1)
    tails = np.abs(components.compute_tail_cdf(np.array([low, high])))
    return [*tails, cluster.cdf(high) - cluster.cdf(low)]


def test_each_tail_is_a_distribution():
    z = np.r_[0, np.geomspace(1e-3, 1e30, 200), np.inf]
    cdf = components.compute_tail_cdf(z)
    assert cdf[0] == 0 and cdf[-1] == 1 and (np.diff(cdf) >= 0).all()
    np.testing.assert_array_equal(components.compute_tail_cdf(-z), -cdf)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_residuals_and_outlier_densities(name):
    make, reference = CONTINUOUS[name]
    z = np.linspace(-5, 5, 2001)
    y = np.where(z < 0, reference.ppf(special.ndtr(z)), reference.isf(special.ndtr(-z)))
    residuals, densities = evaluate_site(make, y)
    np.testing.assert_allclose(residuals.low[0], z, atol=1e-4)
    masses = integrate.trapezoid(densities, y)
    np.testing.assert_allclose(masses[[0, 1, 3]], compute_mass_between(-5, 5), rtol=5e-3)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_outlier_masses_sum_to_one(name):
    make, reference = DISCRETE[name]
    y = np.arange(min(reference.support()[1], 40) + 1, dtype=int)
    residuals, masses = evaluate_site(make, np.r_[y, y])
    masses = masses[:, : len(y)]
    z = stats.norm.isf(reference.sf(y))
    np.testing.assert_allclose(residuals.high[0, : len(y)], z, atol=1e-5)
    expected = compute_mass_between(-np.inf, z[-1])
    np.testing.assert_allclose(masses.sum(1)[[0, 1, 3]], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (CONTINUOUS["normal"][0], np.tan(np.linspace(-1.57, 1.57, 20_001))),
        (DISCRETE["poisson"][0], np.r_[np.arange(-10_000, 10_000), np.arange(30_000) % 12]),
    ],
)
def test_the_marginal_density_integrates_to_one(make, y):
    density = evaluate_site(make, y)[1][components.MARGINAL]
    values, first = np.unique(y, return_index=True)
    assert integrate.trapezoid(density[first], values) == pytest.approx(1, abs=5e-3)


def test_outlier_densities_of_a_censored_site_include_its_censoring():
    """Over good rows, an outlier density over the model's has the mean of its mass."""
    rng = np.random.default_rng(0)
    values, limits = rng.normal(size=200_000), rng.normal(1, 1.5, 200_000)
    is_exact = values <= limits
    residuals, densities = evaluate_site(
        lambda t: dist.RightCensoredDistribution(dist.Normal(0, t), ~is_exact),
        np.minimum(values, limits),
    )
    ratios = densities[components.CLUSTER] / np.exp(residuals.l[0]) * is_exact * (values < 2.5)
    error = ratios.std() / np.sqrt(len(ratios))
    assert ratios.mean() == pytest.approx(stats.norm(3, 1).cdf(2.5), abs=4 * error)


def test_a_site_without_a_family_has_the_residuals_of_a_normal_event():
    y = np.random.default_rng(0).normal(size=(20_000, 3))
    residuals, densities = evaluate_site(lambda t: dist.Normal(0, t).expand([3]).to_event(1), y)
    expected = stats.halfnorm.isf(stats.chi2.sf((y**2).sum(1), 3))
    np.testing.assert_allclose(residuals.low[0], expected, atol=0.02)
    # By importance sampling from the model, over the range that its draws cover.
    ratios = densities[components.UPPER_TAIL] / np.exp(residuals.l[0]) * (expected < 2.5)
    error = ratios.std() / np.sqrt(len(y))
    assert ratios.mean() == pytest.approx(
        components.compute_tail_cdf(np.array([2.5]))[0], abs=4 * error
    )


@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_outlier_densities_along_a_direction_integrate_over_the_plane(correlation):
    covariance, direction = np.array([[1, correlation], [correlation, 1]]), np.array([2.0, 1.0])

    def make(t):
        if correlation:
            return dist.MultivariateNormal(np.zeros(2), t * covariance)
        return dist.Normal(np.zeros(2), t).to_event(1)

    axis = np.linspace(-12, 12, 241)
    y = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    residuals, densities = evaluate_site(make, y, direction)
    row = np.linalg.solve(covariance, direction)
    np.testing.assert_allclose(residuals.low[0], y @ row / np.sqrt(row @ direction), atol=1e-4)
    weights = 0.1**2 * stats.norm.cdf((6 - np.abs(residuals.low[0])) / 0.1)
    np.testing.assert_allclose(
        (densities @ weights)[[0, 1, 3]], compute_mass_between(-6, 6), rtol=0.01
    )


def test_a_fault_density_integrates_to_one():
    """Rows with one far covariate hold a grid of responses, and no weight."""
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    grid = np.linspace(-30, 30, 601)
    x, y = np.r_[x, np.full(len(grid), 50.0)], np.r_[2 * x + noise, grid]
    model_data = read_model(line_model, (x, y))
    observations = describe_observations(
        model_data, Likelihood(model_data).evaluate(np.zeros((1, 3))).sites
    )
    weights = 1.0 * (x < 50)
    start = list_initial_fits(model_data, weights)[0]
    reference = find_regular_mode(model_data, start, weights, np.random.default_rng(0))[0]
    observations = observations._replace(weights=weights.clip(1e-3))
    density = np.exp(
        measure_covariates(model_data, observations, reference).fault_log_density[0, 200:]
    )
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    # It is the response's distribution without that covariate.
    assert integrate.trapezoid(density * grid**2, grid) == pytest.approx(
        np.mean(y[:200] ** 2), rel=0.05
    )


@pytest.mark.parametrize(
    ("name", "y", "log_tail"),
    [("gamma", 1e4, -20_003.23), ("poisson", 9999, -64_197.4), ("beta", 1e-30, -269.09)],
)
def test_residuals_stay_finite_where_the_tail_probability_underflows(name, y, log_tail):
    z = evaluate_site((CONTINUOUS | DISCRETE)[name][0], np.array([y, y, y]))[0].get_nearest_z()[
        0, 0
    ]
    assert special.log_ndtr(-abs(z)) == pytest.approx(log_tail, rel=1e-3)
