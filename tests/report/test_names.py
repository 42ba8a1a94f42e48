"""Names and labels survive the export, and predictions come from the model that was fitted."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.model.reader import read_model
from rhobayes_numpyro.results.labels import Labels
from tests.support.fitting import fit_model
from tests.support.models import INDEX, NOISE, X, known_scale_model, line_model

TABLE = pd.DataFrame({"x": X, "y": X + NOISE + 20 * (INDEX == 3)}, [f"row {i}" for i in INDEX])


def make_fit(**draws):
    posterior = xr.Dataset(
        {k: (["chain", "draw"], np.full((1, 2000), v)) for k, v in draws.items()}
    )
    return xr.DataTree.from_dict({"posterior": posterior})


def reversed_model(x, y):
    b = sample("b", dist.Normal(0, 10))

    def advance(carry, row):
        return carry, sample("y", dist.Normal(b * row[0]), obs=row[1] / 2)

    scan(advance, 0.0, (x, y), reverse=True)


@pytest.mark.filterwarnings("ignore:scan.reverse=True")
def test_a_reversed_scan_keeps_its_labels():
    assert rb.outliers(fit_model(reversed_model, TABLE)).label.iloc[0] == "row 3"


@pytest.mark.parametrize("order", [INDEX, INDEX[::-1], np.argsort(X)])
def test_labels_follow_rows_that_the_model_reorders(order):
    model_data = read_model(lambda x, y: line_model(x[order], y[order]), TABLE)
    labels = Labels(model_data, {"y": (100,)}, None, None)
    assert list(labels.coords["y_dim_0"]) == list(TABLE.index[order])


@pytest.mark.parametrize(
    ("names", "dims", "message"),
    [
        (["draw"], None, "Site 'draw'.*Rename"),
        (["chain"], None, "Site 'chain'.*Rename"),
        (["school"], {"school": ["school"]}, "Site 'school'.*axis"),
        (["a/b", "a.b"], None, "'a.b' and 'a/b' would both be stored"),
        (["effect"], {"y": ["draw"]}, "dims gives site 'y'.*draw"),
    ],
)
def test_names_that_cannot_be_stored_are_refused_before_sampling(names, dims, message, monkeypatch):
    def model(y):
        for name in names:
            numpyro.deterministic(name, np.zeros(2))
        known_scale_model(y)

    monkeypatch.delattr("rhobayes_numpyro.inference.sample.prepare_targets")
    with pytest.raises(rb.ModelError, match=message):
        fit_model(model, (NOISE,), dims=dims)


def test_a_prediction_with_a_slash_in_a_name_can_be_saved(tmp_path):
    predictions = rb.predict(make_fit(**{"lab.mu": 3.0}), handlers.scope(known_scale_model, "lab"))
    predictions.to_netcdf(tmp_path / "predictions.nc")
    assert xr.load_dataset(tmp_path / "predictions.nc")["lab.y"].mean() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("y", [None, NOISE])
def test_predictions_hold_a_conditioned_parameter(y):
    model = handlers.condition(line_model, {"sigma": 0.1})
    predictions = rb.predict(make_fit(a=0.0, b=1.0), model, (X, y))
    assert (predictions.y.values - X).std() == pytest.approx(0.1, rel=0.02)
    np.testing.assert_allclose(predictions.sigma, 0.1)


def test_predictions_under_obs_mask_are_draws():
    def model(y):
        mu = sample("mu", dist.Normal())
        with numpyro.plate("rows", len(y)):
            sample("y", dist.Normal(mu), obs=y, obs_mask=INDEX < 50)

    predictions = rb.predict(make_fit(mu=5.0), model, (NOISE,))
    np.testing.assert_allclose(predictions.y.mean("draw"), 5, atol=0.12)


def test_held_out_counts_a_weight_as_repeated_rows():
    def model(y, count):
        mu = sample("mu", dist.Normal())
        with handlers.scale(scale=count):
            sample("y", dist.Normal(mu), obs=y)

    y, count = np.r_[NOISE[:20], 30], 1 + np.arange(21) % 4
    fits = {"near": make_fit(mu=0.0), "far": make_fit(mu=1.0)}
    weighted = rb.held_out(fits, model, (y, count))
    pd.testing.assert_frame_equal(
        weighted, rb.held_out(fits, known_scale_model, (np.repeat(y, count),))
    )
    expected = np.average(stats.norm.logpdf(y), weights=count)
    assert weighted.log_score["near"] == pytest.approx(expected, rel=1e-4)


def test_the_memory_check_of_predictions_counts_the_values_of_an_event(monkeypatch):
    def model(y=None):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(mu).expand([10**4]).to_event(1), obs=y)

    monkeypatch.setattr("rhobayes_numpyro.validation.get_memory_limit", lambda: 10**6)
    with pytest.raises(rb.ModelError, match="These predictions"):
        rb.predict(make_fit(mu=0.0), model)
