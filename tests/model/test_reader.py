import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, handlers, param, plate, sample
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.model.reader import read_model
from tests.support.agreement import assert_mean, assert_moments
from tests.support.fitting import NO_BACKGROUND, fit_model, get_flagged_rows
from tests.support.models import known_scale_model
from tests.support.reference import compute_contrast, make_midpoint_quantiles
from tests.support.scenarios import linear_model

Y = stats.norm.ppf(make_midpoint_quantiles(40))


def mu():
    return sample("mu", dist.Normal(0, 2))


def improper(y):
    known = sample("centre", dist.ImproperUniform(dist.constraints.real, (), ()))
    sample("y", dist.Normal(sample("mu", dist.Normal(known)), 1), obs=y)


def subsampled(y):
    m = mu()
    with plate("rows", len(y), subsample_size=5) as rows:
        sample("y", dist.Normal(m), obs=y[rows])


def repeated_factor(y):
    m = mu()
    with plate("rows", len(y)), rb.robust():
        factor("y", -jnp.sum((y - m) ** 2))


def change_point(y):
    at = sample("at", dist.DiscreteUniform(0, 39))
    sample("y", dist.Normal(mu() * (jnp.arange(40) > at)), obs=y)


def neighbours(y):
    label = sample("label", dist.Bernoulli(0.5).expand([40]))
    sample("y", dist.Normal(mu() + 3 * jnp.roll(label, 1)), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (known_scale_model, np.r_[Y, np.nan], "Site 'y'.*index 40.*obs_mask"),
        (known_scale_model, [*Y, None], "Site 'y'.*missing"),
        (known_scale_model, pd.Series([1, 2, None, 4], dtype="Int64"), "Site 'y'.*index 2"),
        (known_scale_model, np.ma.masked_greater(Y, 2), "Site 'y'.*missing"),
        (known_scale_model, None, "No observed site.*obs="),
        (known_scale_model, Y[:2], "'y'.*too few"),
        (known_scale_model, ["a", "b", "c"], "numeric"),
        (improper, Y, "'centre' has an improper prior.*proper"),
        (subsampled, Y, "'rows'.*subsample_size"),
        (repeated_factor, Y, "Factor 'y'.*without summing"),
        (change_point, Y, "'at' cannot be summed out"),
        (neighbours, Y, "'label' cannot be summed out"),
        (
            lambda y: sample("y", dist.Normal(mu() + jnp.zeros(40)), obs=y),
            Y[:, None],
            r"'y'.*\(40, 40\).*ravel",
        ),
        (
            lambda y: sample("y", dist.Normal(mu()).expand([40]).to_event(1), obs=y),
            Y,
            "'y' is a single term.*plate",
        ),
        (lambda y: factor("y", -((y - mu()) ** 2)), Y, r"robust\(\)"),
        (lambda y: sample("y", dist.Poisson(jnp.exp(mu())), obs=y), Y, "zero density.*site 'y'"),
        (lambda y: sample("y", dist.Normal(), obs=y), Y, "no latent"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_a_remedy(model, y, message):
    with pytest.raises(rb.ModelError, match=message):
        fit_model(model, {"y": y})


def test_a_nan_covariate_is_named():
    X = Y[:, None].copy()
    X[7] = np.nan
    with pytest.raises(rb.ModelError, match=r"site 'y', index 7.*\['X'\]"):
        fit_model(linear_model, {"X": X, "y": Y})


def weighted(y, present, weights):
    m = mu()
    factor("prior", -(m**2))
    with handlers.mask(mask=present), handlers.scale(scale=weights):
        sample("y", dist.Normal(m, param("sd", 2.0)), obs=y)


@settings(max_examples=10)
@given(st.integers(0, 2**16))
def test_masks_and_weights_multiply_the_bounded_term(seed):
    rng = np.random.default_rng(seed)
    present, weights, y = rng.random(40) < 0.8, rng.uniform(0.1, 3, 40), 5 * rng.standard_t(2, 40)
    own, competitor = rng.normal(size=2)
    data = (np.where(present, y, np.nan), present, weights)
    statistic = rb.statistic(
        weighted, data, rb.Rho(background=None, competitor=rb.Grid({"mu": [competitor]}))
    )
    expected = compute_contrast(
        stats.norm(own, 2).logpdf(y), stats.norm(competitor, 2).logpdf(y), weights=weights * present
    )
    assert statistic({"mu": own}) == pytest.approx(expected, abs=1e-3)
    assert read_model(weighted, data).n == present.sum()


def test_an_unflagged_factor_stays_in_the_prior():
    result = fit_model(weighted, (Y + 1, np.ones(40, bool), np.ones(40)))
    assert_moments(result.posterior.mu, 10 / 12.25, 12.25**-0.5, bias=0.08)


@pytest.mark.parametrize(
    ("first", "second", "sites"), [(None, None, "ab"), (None, False, "a"), (None, True, "b")]
)
def test_flags_choose_the_sites(first, second, sites):
    def model(y):
        m = mu()
        sample("a", dist.Normal(m), obs=y, infer={} if first is None else {"rho": first})
        sample("b", dist.Normal(m), obs=y, infer={} if second is None else {"rho": second})

    result = fit_model(model, (np.r_[Y, 41.0],))
    assert set(rb.outliers(result).site) == set(sites)
    assert set(result.log_likelihood) == {"a", "b"}
    assert_mean(result.posterior.mu, 0 if sites == "ab" else 0.5, 0.05)


@pytest.mark.parametrize("family", [dist.Normal, dist.Poisson])
def test_obs_mask_imputes_the_missing_values(family):
    def model(y, present):
        rate = jnp.exp(mu())
        with plate("rows", len(y)):
            sample("y", family(rate), obs=y, obs_mask=present)

    y, present = np.r_[np.round(Y + 5), 60, np.nan], np.arange(42) < 41
    result = fit_model(model, (y, present))
    assert get_flagged_rows(result) == {40} and len(rb.outliers(result)) == 41
    assert_mean(result.posterior.y[..., -1], 5, 0.3)


def test_conditioned_models_are_read_afresh():
    def model():
        sample("y", dist.Normal(mu(), sample("sigma", dist.HalfNormal(1))).expand([41]))

    for shift in (0, 1):
        result = fit_model(
            handlers.condition(model, {"y": np.r_[Y + shift, 30], "sigma": 1.0}), None
        )
        assert set(result.posterior) == {"mu"} and get_flagged_rows(result) == {40}
        assert_mean(result.posterior.mu, shift, 0.03)


def test_values_on_demand_are_of_the_model_that_was_fitted():
    def model(y):
        sample("y", dist.Normal(mu(), sd), obs=y)

    sd = 1.0
    result = fit_model(model, (Y,))
    sd = 2.0
    assert float(result.posterior_predictive.y.std()) == pytest.approx(1, abs=0.05)


def test_a_model_may_compute_with_its_concrete_data():
    def model(table):
        group = table["group"].to_numpy()
        means = sample("means", dist.Normal(0, 5).expand([len(np.unique(group))]))
        sample("y", dist.Normal(means[group]), obs=table["y"].to_numpy())

    table = pd.DataFrame({"group": np.repeat([0, 1], 40), "y": np.r_[Y, Y + 3], "note": "text"})
    assert_mean(fit_model(model, (table,)).posterior.means, [0, 3], 0.03)


def test_a_table_may_have_spare_columns_unless_an_argument_is_missing():
    table = pd.DataFrame({"y": Y, "note": "text"})
    assert read_model(known_scale_model, table).n == len(Y)
    with pytest.raises(rb.ModelError, match="'Y'"):
        read_model(lambda y=Y: known_scale_model(y), table.rename(columns={"y": "Y"}))


def test_text_and_empty_columns_are_named():
    with pytest.raises(rb.ModelError, match="^These arguments are not numbers: {'y': 'a'}"):
        fit_model(known_scale_model, {"y": pd.Series(list("abcd"))})
    with pytest.raises(rb.ModelError, match="0 observations"):
        fit_model(known_scale_model, {"y": Y[:0]})


def test_a_distribution_needs_only_log_prob():
    class Bell(dist.Distribution):
        pytree_data_fields = ("loc",)
        support = dist.constraints.real

        def __init__(self, loc):
            self.loc = loc
            super().__init__()

        def log_prob(self, value):
            return -((value - self.loc) ** 2) / 2

    def model(y):
        sample("y", Bell(sample("mu", Bell(0.0))), obs=y)

    result = fit_model(model, (np.r_[Y, 9, 9, 9],))
    assert get_flagged_rows(result) == {40, 41, 42}
    assert_moments(result.posterior.mu, 0, 41**-0.5)


def test_large_integers_do_not_overflow():
    def model(x, y):
        sample("y", dist.Normal(mu() * x**2 / 1e10), obs=y)

    x = np.arange(100_000, 100_040)
    assert rb.estimate(model, (x, Y + 2), NO_BACKGROUND)["mu"] == pytest.approx(2, abs=0.01)
