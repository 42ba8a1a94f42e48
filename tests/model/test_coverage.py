"""What stock NUTS fits, with one likelihood term a row and a proper posterior, we fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, sample
from numpyro.infer.reparam import CircularReparam
from numpyro.infer.util import potential_energy
from scipy import special, stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.model.reader import read_model, read_structure
from tests.support.agreement import assert_mean
from tests.support.fitting import compute_pointwise, fit_model
from tests.support.models import INDEX, NOISE, X, line_model

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def test_a_multinomial_may_have_a_total_for_each_row():
    def model(total, y):
        sample("y", dist.Multinomial(total, sample("p", dist.Dirichlet(jnp.ones(3)))), obs=y)

    total = 20 + INDEX % 15
    counts = np.random.default_rng(0).multinomial(total, [0.2, 0.3, 0.5])
    result = fit_model(model, (total, counts))
    assert_mean(result.posterior["p"], counts.sum(0) / total.sum(), 0.005)
    np.testing.assert_array_equal(result.posterior_predictive.y[0, 0].values.sum(-1), total)


def interval_model(y, left=INDEX < 0, right=INDEX < 0):
    base = dist.LogNormal(sample("mu", dist.Normal(0, 5)), sample("sigma", dist.HalfNormal(2)))
    sample("y", dist.IntervalCensoredDistribution(base, left, right), obs=y)


LOWER = np.floor(np.exp(2 + 0.4 * NOISE))


@pytest.mark.parametrize("limit", [np.inf, 10])
def test_intervals_are_fitted_with_or_without_an_infinite_bound(limit):
    bounds = np.c_[LOWER.clip(max=limit), np.where(limit > LOWER, LOWER + 1, np.inf)]
    result = fit_model(interval_model, (bounds,))
    assert_mean(result.posterior["mu"], 2 + 0.4 * NOISE.mean(), 0.03)
    np.testing.assert_array_equal(result.observed_data.y, bounds)


@pytest.mark.parametrize("unused", [np.inf, np.nan, 1.0])
def test_the_unused_bound_of_a_censored_row_may_be_anything(unused):
    left, right = INDEX % 4 == 0, INDEX % 4 == 1
    bounds = np.c_[np.where(left, -unused, LOWER), np.where(right, unused, LOWER + 1)]
    assert read_model(interval_model, (bounds, left, right)).n == 100
    found = compute_pointwise(interval_model, (bounds, left, right), {"mu": 2.0, "sigma": 0.6})
    cdf = stats.lognorm(0.6, scale=np.exp(2)).cdf
    expected = np.where(right, 1, cdf(LOWER + 1)) - np.where(left, 0, cdf(LOWER))
    np.testing.assert_allclose(found, np.log(expected), atol=1e-3)


def test_a_circular_reparameterization_is_fitted():
    @handlers.reparam(config={"direction": CircularReparam()})
    def model(y):
        sample("y", dist.VonMises(sample("direction", dist.VonMises(0, 0.5)), 20.0), obs=y)

    y = 1 + 0.22 * NOISE
    assert_mean(fit_model(model, (y,)).posterior["direction"], y.mean(), 0.01)


def imputation_model(x, y):
    prior = dist.Normal(sample("location", dist.Normal(0, 10)), 1)
    x = jnp.concatenate([x, sample("imputed", prior.expand([30]).mask(False))])
    sample("x", prior, obs=x)
    line_model(x, y)


def test_masked_imputation_is_fitted():
    result = fit_model(imputation_model, (X[:70], 2 * X + NOISE))
    assert_mean(result.posterior["b"], 2, 0.15)
    assert (rb.outliers(result).site == "x").sum() == 70
    assert np.isnan(result.observed_data.x[70:]).all()


def partly_masked_model(x, y):
    shifts = sample("shifts", dist.Normal(0, 3).expand([2]).mask(np.array([True, False])))
    factor("prior", dist.Laplace(5.0).log_prob(shifts[1]))
    line_model(x, y, shifts[INDEX % 2])


def bounded_model(x, y):
    line_model(x, y, sample("shift", dist.ImproperUniform(dist.constraints.interval(2, 3), (), ())))


def calibrated_model(x, y):
    shift = sample("shift", FLAT)
    drift = sample("drift", dist.Normal(sample("center", FLAT)))
    sample("lab", dist.Normal(shift + drift), obs=np.array([0.3, 0.1]), infer={"rho": False})
    line_model(x, y, shift)


def truncated_prior_model(x, y):
    line_model(x, y, sample("shift", dist.TruncatedDistribution(dist.StudentT(3.0), low=0.0)))


def tempered_model(x, y):
    with handlers.scale(scale=4.0):
        sample("unrelated", dist.Normal())
    line_model(x, y)


class NumPyPoisson(dist.Distribution):
    """Its `log_prob` needs concrete observations, which stock NUTS gives it."""

    support = dist.constraints.nonnegative_integer

    def __init__(self, rate):
        self.rate = rate
        super().__init__()

    def log_prob(self, value):
        return value * jnp.log(self.rate) - self.rate - special.gammaln(value + 1)


def scipy_model(x, y):
    sample("y", NumPyPoisson(jnp.exp(sample("b", dist.Normal()) * x)), obs=np.round(y**2))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: imputation_model(x[:70], y),
        partly_masked_model,
        bounded_model,
        calibrated_model,
        truncated_prior_model,
        tempered_model,
        scipy_model,
    ],
)
def test_the_density_is_that_of_stock_nuts(model):
    model_data = read_model(model, (X, NOISE))

    @jax.jit
    def evaluate_both(theta):
        prior, l = model_data.model.evaluate(theta)
        energy = potential_energy(model, (X, NOISE), {}, model_data.model.split(theta))
        return prior + l @ model_data.weights, -energy

    found, expected = map(float, evaluate_both(np.linspace(-0.5, 0.7, model_data.d)))
    assert found == pytest.approx(expected, rel=1e-5) and len(model_data.prior_draws) > 200


def test_masked_entries_that_nothing_reads_get_a_proper_prior():
    def model(x, y):
        shifts = sample("shifts", dist.Normal().expand([3]).mask(np.arange(3) < 2))
        line_model(x, y, shifts[INDEX % 2])

    pure = read_structure(model, (X, NOISE), True).model
    priors = jax.jit(jax.vmap(pure.evaluate))(np.outer([0.0, 2.0], np.arange(6) == 2))[0]
    assert priors[0] - priors[1] == pytest.approx(2)


def add_difference_penalty():
    shifts = sample("shift", FLAT.expand([2]))
    factor("penalty", -((shifts[0] - shifts[1]) ** 2))
    return shifts[INDEX % 2]


@pytest.mark.parametrize(
    "draw_shift",
    [
        lambda: sample("shift", FLAT),
        lambda: sample("shift", dist.Normal().mask(False)),
        lambda: sample("shift", dist.Normal().expand([2]).mask(np.array([True, False])))[INDEX % 2],
        lambda: sample("shift", dist.ImproperUniform(dist.constraints.positive, (), ())),
        add_difference_penalty,
    ],
)
def test_a_prior_that_only_the_bounded_terms_constrain_is_refused(draw_shift):
    with pytest.raises(rb.ModelError, match="'shift' has an improper prior"):
        read_model(lambda x, y: line_model(x, y, draw_shift()), (X, NOISE))


def test_a_mask_applies_to_whole_events():
    def model(y):
        pair = dist.Normal(sample("mu", dist.Normal())).expand([50, 2]).to_event(1)
        sample("y", pair.mask(INDEX[:50] > 9), obs=y)

    np.testing.assert_array_equal(
        read_model(model, (NOISE.reshape(50, 2),)).weights, INDEX[:50] > 9
    )
