import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import rhobayes_numpyro as rb
from tests.support.fitting import NO_BACKGROUND, fit_model
from tests.support.models import known_scale_model
from tests.support.reference import make_midpoint_quantiles
from tests.support.scenarios import linear_model

Y = stats.norm.ppf(make_midpoint_quantiles(50))


def compute_distance(shift):
    return np.sqrt(-np.expm1(-np.square(shift) / 8))


def test_distance_is_averaged_over_observations():
    a, b = ({"a": 0, "b": [slope], "sigma": 1} for slope in (0, 2))
    assert rb.Geometry(linear_model, (Y[:, None], Y)).distance(a, b) == pytest.approx(
        np.sqrt(np.mean(compute_distance(2 * Y) ** 2)), abs=1e-5
    )


def test_distance_without_a_closed_form():
    geometry = rb.Geometry(
        lambda y: sample("y", dist.Laplace(sample("mu", dist.Normal())), obs=y), (Y,)
    )
    assert geometry.distance({"mu": 0}, {"mu": 1}) == pytest.approx(
        np.sqrt(1 - 1.5 * np.exp(-0.5)), rel=0.02
    )


def test_a_net_covers_is_separated_and_makes_a_finite_model():
    geometry, candidates = rb.Geometry(known_scale_model, (Y,)), np.linspace(-3, 3, 601)
    net = geometry.net(0.02, rb.Grid({"mu": candidates}))
    points = net.values["mu"]
    assert (
        compute_distance(candidates[:, None] - points).min(1).max()
        <= 0.02
        < compute_distance(np.diff(np.sort(points))).min()
    )
    table = rb.exact(geometry.finite_model(net), (Y,), NO_BACKGROUND)
    assert np.sqrt(table.probability @ table.mu**2) == pytest.approx(50**-0.5, rel=0.1)
    assert fit_model(known_scale_model, (Y,), rho=rb.Rho(competitor=net)).attrs["sup_gap"] < 0.05
    assert 15 < len(geometry.net(0.2)) < 40


@pytest.mark.parametrize("rho", [True, False, NO_BACKGROUND])
@pytest.mark.parametrize(
    ("loss", "w"),
    [
        (2, np.square),
        ((1, 3.0), lambda z: np.expm1(3 * z)),
        (np.tanh, np.tanh),
        (lambda z: z**2 - 5,) * 2,
    ],
)
def test_bayes_estimator_minimises_the_risk(rho, loss, w):
    def model(y):
        sample("y", dist.Poisson(sample("rate", dist.Exponential(0.1))), obs=y)

    data = ([0, 1, 0, 2, 0, 0, 1, 0],)
    result, grid = fit_model(model, data, rho=rho), np.linspace(0.2, 1.2, 501)
    roots = np.sqrt(result.posterior.rate.values.ravel())
    risks = [w(np.sqrt(-np.expm1(-((np.sqrt(rate) - roots) ** 2) / 2))).mean() for rate in grid]
    found = rb.Geometry(model, data).bayes_estimate(result, loss)
    assert found["rate"] == pytest.approx(grid[np.argmin(risks)], abs=0.015)
    assert found.value == pytest.approx(min(risks), rel=1e-3)


def test_balls_match_the_normal_posterior():
    geometry, result, sd = (
        rb.Geometry(known_scale_model, (Y,)),
        fit_model(known_scale_model, (Y,), rho=False, num_samples=4000),
        50.25**-0.5,
    )
    assert geometry.credible_radius(result) == pytest.approx(compute_distance(1.96 * sd), rel=0.05)
    assert geometry.ball_mass(result, {"mu": 0}, compute_distance(sd)) == pytest.approx(
        0.683, abs=0.03
    )


@pytest.mark.parametrize("n", [400, 40_000])
def test_prior_radius_of_a_locally_flat_prior(n):
    """Doubling a small ball doubles its mass, so exp(n η² / 2) = 2."""
    assert rb.Geometry(known_scale_model, (Y,)).prior_radius({"mu": 0}, n) == pytest.approx(
        np.sqrt(2 * np.log(2) / n), rel=0.08
    )


def test_bounds_say_when_they_say_nothing():
    small, huge = rb.bounds(1000, eta=0.05, vc_dimension=4), rb.bounds(10**10, eta=1e-4, size=100)
    assert small.epsilon == pytest.approx(2750 * np.sqrt(1.08765 * 0.004) * 6.52146**1.5, rel=1e-4)
    assert "says nothing" in str(small) and "says nothing" not in str(huge)
    assert huge.radius == pytest.approx(16e-4 + 0.62 * huge.epsilon + 1312.5 * np.sqrt(8.61e-10))


@pytest.mark.parametrize(
    ("family", "h2"),
    [
        (lambda a: dist.Gamma(100, 100 / a), 1 - (2 * 1.0002**0.5 / 2.0002) ** 100),
        (lambda a: dist.Pareto(a, 2), 1 - 1 / 1.0002),
    ],
)
def test_small_distances_are_resolved(family, h2):
    ones = np.ones(50)  # a constant of the model, in double precision
    geometry = rb.Geometry(
        lambda y: sample("y", family(ones * sample("a", dist.LogNormal())), obs=y), (np.exp(Y),)
    )
    assert geometry.distance({"a": 1}, {"a": 1.0002}) == pytest.approx(np.sqrt(h2), rel=0.01)


def test_prior_radius_of_a_vague_prior():
    def model(y):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 1e4).expand([3]))).to_event(1), obs=y)

    found = rb.Geometry(model, (np.zeros((400, 3)),)).prior_radius({"mu": np.zeros(3)})
    assert found == pytest.approx(np.sqrt(6 * np.log(2) / 400), rel=0.08)
