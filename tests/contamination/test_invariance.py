import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rhobayes_numpyro as rb
from tests.support import scenarios
from tests.support.agreement import assert_same_posterior
from tests.support.fitting import fit_model, get_draws, get_flagged_rows


def scaled_line_model(x, y, unit=1.0):
    a, b = (numpyro.sample(name, dist.Normal(0, 10 * unit)) for name in "ab")
    numpyro.sample(
        "y", dist.Normal(a + b * x, numpyro.sample("sigma", dist.HalfNormal(10 * unit))), obs=y
    )


def draw_points(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=120)
    return x, 1 + 2 * x + rng.normal(size=120) + 12 * (np.arange(120) < 10)


@settings(max_examples=6)
@given(st.integers(0, 2**16), st.sampled_from([1e-6, 1e6]))
def test_units_row_order_and_seed_do_not_matter(seed, unit):
    x, y = draw_points(seed)
    order = np.random.default_rng(seed).permutation(120)
    plain, changed = (
        fit_model(scaled_line_model, (x, y, 1.0)),
        fit_model(scaled_line_model, (x[order], unit * y[order], unit), seed=seed + 1),
    )
    assert_same_posterior(
        {k: v.astype(float) / unit for k, v in get_draws(changed).items()}, get_draws(plain)
    )
    assert {order[i] for i in get_flagged_rows(changed)} == get_flagged_rows(plain)


def test_containers_give_one_result():
    x, y = (np.round(3 * v).astype(int) for v in draw_points(0))
    expected = fit_model(scaled_line_model, (x.astype(float), y.astype(float))).posterior.b.values
    for hold in (list, np.asarray, pd.Series, jnp.asarray, lambda v: pd.Series(v, dtype="Int16")):
        np.testing.assert_allclose(
            fit_model(scaled_line_model, (hold(x), hold(y))).posterior.b, expected, atol=1e-3
        )


@pytest.mark.parametrize("far", [1e4, 1e15, 1e30])
def test_the_size_of_an_outlier_does_not_matter(far):
    x, y = draw_points(0)
    result = fit_model(scaled_line_model, (x, np.r_[far * np.resize([1, -1], 10), y[10:]]))
    assert get_flagged_rows(result) == set(range(10))
    assert_same_posterior(
        get_draws(result), get_draws(fit_model(scaled_line_model, (x[10:], y[10:]), rho=False))
    )


@pytest.mark.parametrize(
    ("make", "column", "value"),
    [
        (scenarios.make_gamma_case, "y", -1.0),
        (scenarios.make_gamma_case, "y", 0.0),
        (scenarios.make_poisson_case, "y", -999),
        (scenarios.make_poisson_case, "X", 999.0),
    ],
)
def test_values_outside_the_support_or_that_overflow_are_set_aside(make, column, value):
    case = make(np.random.default_rng(0))._replace(is_outlier=np.arange(300) < 4)
    case.data[column][:4] = value
    result = fit_model(case.model, case.data)
    assert get_flagged_rows(result) == set(range(4))
    assert_same_posterior(
        get_draws(result), get_draws(fit_model(case.model, case.drop_outliers(), rho=False))
    )


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (scenarios.make_linear_case, {"share": 0.1, "leverage": 10}),
        (scenarios.make_linear_case, {"n": 1000, "p": 49, "share": 0.1, "shift": 20}),
        (scenarios.make_poisson_case, {"share": 0.05, "leverage": 6}),
        (scenarios.make_logistic_case, {"points": 2}),
        (scenarios.make_intercepts_case, {"share": 0.05, "shift": 10}),
    ],
)
def test_masked_outliers_leave_the_fit_of_the_good_data(make, options):
    case = make(np.random.default_rng(3), **options)
    result = fit_model(case.model, case.data)
    assert get_flagged_rows(result) == set(np.flatnonzero(case.is_outlier))
    assert_same_posterior(
        get_draws(result),
        get_draws(fit_model(case.model, case.drop_outliers(), rho=False)),
        0.27,
        0.04,
    )


def test_a_large_share_of_outliers_is_fitted_and_questioned():
    case = scenarios.make_location_case(np.random.default_rng(0), share=0.3, shift=9)
    with pytest.warns(rb.RhoWarning, match="30% .* the model itself is probably wrong"):
        assert get_flagged_rows(fit_model(case.model, case.data)) == set(range(45))
