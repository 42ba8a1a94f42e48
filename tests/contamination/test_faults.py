"""Inputs on which a floor can be silently wrong, each with its right value."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, sample
from scipy import special, stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.contamination.pilot import fit_bayes_pilot, fit_pilots
from rhobayes_numpyro.model.reader import read_model
from rhobayes_numpyro.numerics.compilation import limit_blas_threads
from tests.support import scenarios
from tests.support.agreement import assert_mean
from tests.support.fitting import fit_model, fit_pilot, get_flagged_rows
from tests.support.models import INDEX, NOISE, X
from tests.support.random_scenarios import make_scenario

pytestmark = pytest.mark.filterwarnings("ignore:.* were set aside")


def find_solution(model, *data):
    """The most probable solution's parameters, and the rows that it flags."""
    pilot = fit_pilot(model_data := read_model(model, data))
    values = {
        k: float(v) for k, v in model_data.model.constrain(pilot.approximation.center).items()
    }
    return values, set(np.flatnonzero(pilot.outlier_log_odds > 0))


@pytest.mark.parametrize("unit", [1.0, 1e-3])
def test_zeros_and_censored_rows_are_kept_in_any_unit(unit):
    def hurdle(y):
        gate, mu = sample("gate", dist.Beta(1, 1)), sample("mu", dist.Normal(0, 10))
        sample("y", dist.HurdleLogNormal(gate, mu, sample("sigma", dist.HalfNormal(2))), obs=y)

    def limited(is_censored, y, unit):
        base = dist.Normal(
            unit * sample("mu", dist.Normal(0, 10)), unit * sample("sigma", dist.HalfNormal(5))
        )
        sample("y", dist.LeftCensoredDistribution(base, is_censored), obs=y)

    values, rows = find_solution(hurdle, unit * np.exp(0.5 * NOISE) * (INDEX >= 11))
    assert not rows and values["gate"] == pytest.approx(12 / 102, abs=0.003)
    values, rows = find_solution(limited, NOISE < -1, (5 + NOISE.clip(-1)) * unit, unit)
    assert not rows and values["sigma"] == pytest.approx(0.95, abs=0.03)


def test_a_frequency_table_keeps_its_tails():
    def model(y):
        mu = sample("mu", dist.Normal(0, 50))
        sample("y", dist.Normal(mu, sample("sigma", dist.HalfNormal(20))), obs=y)

    y = np.round(np.random.default_rng(0).normal(20, 2, 5000))
    values, counts = np.unique(y, return_counts=True)
    result = fit_model(lambda y, count: handlers.scale(model, count)(y), (values, counts * 1.0))
    assert_mean(result.posterior["sigma"], y.std(), 0.015)


@pytest.mark.parametrize("other_slope", [0.0, 3.0])
def test_a_weak_slope_survives_sentinels(other_slope):
    covariates = np.c_[np.where(INDEX < 3, -999, X), X[::-1]]
    y = 0.2 * X + other_slope * X[::-1] + NOISE
    result = fit_model(scenarios.linear_model, (covariates, y))
    expected = np.linalg.lstsq(np.c_[covariates, np.ones(100)][3:], y[3:])[0][0]
    assert get_flagged_rows(result) == {0, 1, 2}
    assert_mean(result.posterior["b"][..., 0], expected, 0.03)


def test_a_slope_survives_a_covariate_in_the_wrong_unit():
    covariates = np.c_[np.where(INDEX < 20, 10 * X, X), X[::-1]]
    result = fit_model(scenarios.linear_model, (covariates, 0.6 * X + 0.7 * NOISE))
    assert_mean(result.posterior["b"][..., 0], 0.6, 0.1)


def test_a_near_cluster_is_set_aside():
    result = fit_model(scenarios.location_model, (NOISE + 4 * (INDEX < 30),))
    assert_mean(result.posterior["mu"], NOISE[30:].mean(), 0.12)


def test_values_beside_a_pole_are_outliers_under_a_small_shape_and_under_censoring():
    def gamma(y):
        sample(
            "y", dist.Gamma(*(sample(k, dist.LogNormal(0, 2)) for k in ("shape", "rate"))), obs=y
        )

    def weibull(y):
        base = dist.Weibull(*(sample(k, dist.LogNormal(0, 1)) for k in ("scale", "shape")))
        sample("y", dist.RightCensoredDistribution(base, y >= 1.5), obs=y)

    y = np.where(INDEX < 10, 1e-6, np.random.default_rng(0).gamma(0.7, size=100))
    values, rows = find_solution(gamma, y)
    assert rows == set(range(10))
    assert values["shape"] == pytest.approx(stats.gamma.fit(y[10:], floc=0)[0], rel=0.05)
    y = np.r_[0, [1e-8] * 3, np.random.default_rng(0).weibull(2, 116)].clip(max=1.5)
    values, rows = find_solution(weibull, y)
    assert rows == set(range(4))
    assert values["shape"] == pytest.approx(find_solution(weibull, y[4:])[0]["shape"], rel=0.02)


@pytest.mark.parametrize("temperature", [0.16, 1.0, 5.0])
def test_a_factor_is_judged_free_of_its_scale(temperature):
    def model(y, temperature):
        noise = dist.Normal(sample("mu", dist.Normal(0, 10)), sample("sigma", dist.HalfNormal(10)))
        with rb.robust():
            factor("y", temperature * noise.log_prob(y))

    y = np.random.default_rng(0).normal(size=500) + 8 * (np.arange(500) < 25)
    values, rows = find_solution(model, y, temperature)
    assert set(range(25)) <= rows and len(rows) - 25 < 0.01 * 475
    assert values["sigma"] == pytest.approx(y[25:].std(), rel=0.04)


def survival_model(time, is_event, takes_part=None):
    rate = sample("rate", dist.LogNormal(0, 2))
    with handlers.mask(mask=is_event):
        sample("time", dist.Exponential(rate), obs=time)
    with (
        handlers.infer_config(config_fn=lambda site: {}) if takes_part is None else rb.robust(False)
    ):
        factor("censored", jnp.where(is_event, 0, -rate * time))


def test_a_factor_of_the_data_beside_a_site_takes_part():
    lifetime, limit = np.random.default_rng(0).exponential([[1], [2]], (2, 200))
    time, is_event = np.minimum(lifetime, limit), lifetime < limit
    expected = is_event[2:].sum() / time[2:].sum()
    time[:2], is_event[:2] = 999, False
    result = fit_model(survival_model, (time, is_event))
    table = rb.outliers(result).query("probability > 0.5")
    assert set(zip(table.site, table["index"], strict=True)) == {("censored", 0), ("censored", 1)}
    assert_mean(result.posterior["rate"], expected, 0.03 * expected)
    assert [
        site.name for site in read_model(survival_model, (time, is_event, False)).layout.sites
    ] == ["time"]


def test_a_factor_of_the_latents_alone_stays_in_the_prior():
    def model(y):
        effect = sample("effect", dist.Normal().expand([100]))
        factor("penalty", -0.3 * jnp.abs(effect))
        sample("y", dist.Normal(effect), obs=y)

    assert [site.name for site in read_model(model, (NOISE,)).layout.sites] == ["y"]


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (scenarios.location_model, (np.zeros(100),)),
        (scenarios.location_model, (np.full(100, 5.3),)),
        (scenarios.linear_model, (np.c_[X, NOISE], 1 + 2 * X)),
        (scenarios.linear_model, (np.c_[X, NOISE], 1 + 2 * X + 9 * (INDEX < 5))),
    ],
)
def test_data_without_noise_are_refused(model, data):
    with pytest.raises(rb.ModelError, match="Site 'y' has no noise"):
        fit_model(model, data)


@pytest.mark.parametrize("sentinel", [-999, 999])
def test_sentinels_that_overflow_a_log_link_do_not_hold_the_slope_at_zero(sentinel):
    case = scenarios.make_gamma_case(np.random.default_rng(0), share=0.1)
    case.data["X"][case.is_outlier, 0] = sentinel
    result = fit_model(case.model, case.data)
    assert get_flagged_rows(result) == set(range(30))
    assert_mean(result.posterior["b"], case.truth["b"], 0.08)


def test_sentinels_far_off_the_principal_direction_of_an_event_are_outliers():
    y = np.c_[X, NOISE][:50]
    y[0, 0], y[1, 1] = 9999, -999

    def model(y):
        scale = sample("sigma", dist.HalfNormal(5))
        sample(
            "y", dist.Normal(sample("mu", dist.Normal(0, 5)), scale).expand([2]).to_event(1), obs=y
        )

    assert find_solution(model, y)[1] == {0, 1}


def find_mixture_moments(model, data):
    """The mean and the sd of θ over the solutions."""
    pilots = limit_blas_threads(fit_pilots)(read_model(model, data))
    shares = special.softmax([pilot.log_evidence for pilot in pilots])
    mean = shares @ [pilot.approximation.center for pilot in pilots]
    return mean, np.sqrt(
        shares @ [p.approximation.sd**2 + (p.approximation.center - mean) ** 2 for p in pilots]
    )


@pytest.mark.parametrize(
    ("family", "kind", "design"),
    [
        ("normal", "sentinel in x", "skewed"),
        ("censored weibull", "sentinel in x", "correlated"),
        ("logistic", "leverage cluster", "correlated"),
        ("nonlinear", "unit error in x", "correlated"),
        ("multivariate", "shift 4", "normal"),
        ("multivariate", "wide noise", "normal"),
        ("gamma", "wide noise", "normal"),
    ],
)
def test_scenarios_with_a_fifth_of_the_rows_bad_keep_their_coefficients_and_scales(
    family, kind, design
):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        _, case, clean = make_scenario(rng, family, kind, design, "strong", 300, 0.2)
        mean, sd = find_mixture_moments(case.model, case.data)
        good = {name: values[~case.is_outlier] for name, values in clean.items()}
        expected = limit_blas_threads(fit_bayes_pilot)(
            read_model(case.model, good)
        ).approximation.center
        assert np.abs((mean - expected) / sd).max() < 3
