"""Arguments reach the model as stock NumPyro passes them, whatever holds them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpyro import sample
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.model.reader import read_model
from tests.support.agreement import assert_mean
from tests.support.fitting import compute_pointwise, fit_model, record_compilations
from tests.support.models import INDEX, NOISE, X, line_model

VALUES = {"a": 0.0, "b": 1.0, "sigma": 1.0}
FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]


def assert_covariate(model, data, expected):
    found = compute_pointwise(model, data, VALUES)
    np.testing.assert_allclose(found, stats.norm(expected).logpdf(NOISE), rtol=1e-4)


@pytest.mark.parametrize("rho", [True, False])
def test_unix_seconds_keep_their_precision(rho):
    y = 0.1 * INDEX + NOISE
    result = fit_model(lambda t, y: line_model(t - t[0], y), (1_700_000_000 + INDEX, y), rho=rho)
    assert_mean(result.posterior["b"], np.polyfit(INDEX, y, 1)[0], 0.001)


def test_a_date_as_an_integer_keeps_its_last_digits():
    day = INDEX % 28
    result = fit_model(lambda t, y: line_model(t % 100, y), (20240101 + day, 2 * day + NOISE))
    assert_mean(result.posterior["sigma"], NOISE.std(), 0.04)


@pytest.mark.parametrize(
    ("preprocess", "column"),
    [
        (lambda day: day**4 / 1e10, 265 + INDEX),
        (lambda day: jnp.ones(()) * day**4 / 1e10, 265 + INDEX),
        (lambda day: jnp.asarray(day) ** 4 / 1e10, 265 + INDEX),
        (lambda day: jnp.square(day) / 1e10, 100_000 + INDEX),
        (lambda t: jnp.ones(()) * t[-1] / 1e12 + X, 1_700_000_000_000 + INDEX),
        (lambda t: jnp.asarray(t) % 100 / 50, 20240101 + INDEX),
        (lambda t: (jnp.asarray(t) - t[0]) / 50, 1_700_000_000 + INDEX),
    ],
)
def test_integers_neither_overflow_nor_round(preprocess, column):
    with jax.enable_x64(True):
        expected = np.asarray(preprocess(column))
    assert_covariate(lambda t, y: line_model(preprocess(t), y), (column, NOISE), expected)


def test_an_integer_that_must_overflow_is_refused():
    def model(group, y):
        line_model(jnp.arange(400.0)[group] + jnp.ones(()) * group**4, y)

    with pytest.raises(rb.ModelError, match=r"integer 17555190016.*astype\(float\)"):
        read_model(model, (265 + INDEX, NOISE))


@pytest.mark.parametrize("t", [1.7e9 + INDEX, 1_700_000_000_000 + INDEX])
def test_timestamps_that_reach_jax_whole_are_refused(t):
    with pytest.raises(rb.ModelError, match="from 17.*32 bits round away.*offset"):
        read_model(lambda t, y: line_model(jnp.asarray(t) - t[0], y), (t, NOISE))


def test_a_model_may_use_the_methods_of_a_series_and_of_a_list():
    def model(x, widths, y):
        line_model(jnp.asarray(x / x.std()) * len(widths + [1]), y)

    assert_covariate(model, (pd.Series(X), [3, 4], NOISE), 3 * X / X.std(ddof=1))


def test_a_model_may_use_the_methods_of_a_jax_array_unless_they_lose_precision():
    def model(x, y):
        line_model((x - x[0]).at[0].set(1.0), y)

    assert_covariate(model, (X, NOISE), np.r_[1, X[1:] - X[0]])
    with pytest.raises(rb.ModelError, match="32 bits round away.*enable_x64"):
        read_model(model, (1.7e9 + X, NOISE))


def test_a_model_cannot_change_the_callers_arrays():
    def model(x, y):
        x *= 2
        line_model(x, y)

    x = X.copy()
    assert read_model(model, (x, NOISE)).n == 100
    assert_covariate(model, (x, NOISE), 2 * X)
    np.testing.assert_array_equal(x, X)


def test_a_dict_argument_keeps_its_order():
    def model(columns, y):
        line_model(next(iter(columns.values())), y)

    assert_covariate(model, ({"z": X, "a": -X}, NOISE), X)


def test_a_refit_on_other_floats_compiles_nothing():
    def model(x, y, prior_scale):
        center = sample("center", dist.Normal(y.mean(), prior_scale))
        sample("y", dist.Normal(center + sample("b", dist.Normal()) * (x - x[0]), y.std()), obs=y)

    fit_model(model, (X, NOISE, 2.0))
    with record_compilations() as compiled:
        result = fit_model(model, (X[::-1], 3 * NOISE + 50, 3.5))
    assert not compiled
    assert_mean(result.posterior["center"], 50, 1)


def test_series_in_different_orders_are_refused():
    x = pd.Series(X)
    with pytest.raises(rb.ModelError, match="indexes of 'x' and 'y' differ.*reindex"):
        read_model(line_model, {"x": x.sort_values(), "y": 2 * x + NOISE})
    assert_covariate(line_model, (x, pd.Series(NOISE, INDEX + 500)), X)


@pytest.mark.parametrize("make_frame", FRAMES)
def test_a_frame_may_have_spare_columns_beside_a_defaulted_argument(make_frame):
    assert_covariate(line_model, make_frame({"note": ["text"] * 100, "y": NOISE, "x": X}), X)
    with pytest.raises(rb.ModelError, match="column 'ofset'.*argument is 'offset'"):
        read_model(line_model, make_frame({"x": X, "y": NOISE, "ofset": X}))


@pytest.mark.parametrize("make_frame", FRAMES)
def test_a_frame_or_its_columns_may_be_arguments(make_frame):
    frame = make_frame({"x": X, "y": NOISE})
    assert_covariate(line_model, (frame["x"], frame["y"]), X)
    assert_covariate(lambda table: line_model(table["x"].to_numpy(), table["y"]), (frame,), X)
    assert_covariate(lambda table, y: line_model(table @ jnp.array([1.0, 0]), y), (frame, NOISE), X)


@pytest.mark.parametrize("make_frame", FRAMES)
def test_a_null_in_a_frame_is_named(make_frame):
    with pytest.raises(rb.ModelError, match="Site 'y'.*missing.*index 99"):
        read_model(line_model, make_frame({"x": X, "y": [*range(99), None]}))


def test_a_lazy_frame_is_refused():
    with pytest.raises(rb.ModelError, match=r"LazyFrame.*collect\(\)"):
        read_model(line_model, pl.LazyFrame({"x": X, "y": NOISE}))
