import pickle
import shutil
from functools import partial
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.results.container import make_container
from tests.support import scenarios
from tests.support.fitting import SEED, fit_model, get_flagged_rows
from tests.support.models import known_scale_model
from tests.support.reference import make_midpoint_quantiles

CASE = scenarios.make_linear_case(np.random.default_rng(0), n=120, share=0.05, shift=15)
NAMES = ["<script>x</script>", r"$\broken$", *(f"plot {i}" for i in range(2, 120))]
DATA = {"X": CASE.data["X"], "y": pd.Series(CASE.data["y"], NAMES)}


@pytest.fixture(scope="module")
def report():
    labels = {"coords": {"term": ["<b>", r"$\x$", "c"]}, "dims": {"b": ["term"]}}
    return rb.compare(scenarios.linear_model, DATA, progress_bar=False, **labels)


def test_the_table_and_the_verdict(report):
    row, draws = report.table.loc["sigma"], report.standard.posterior.sigma
    assert row["shift"] == pytest.approx(float(draws.mean() - row.rho_mean) / row.rho_sd, rel=1e-4)
    assert (
        row.hellinger > 0.95
        and row.width_ratio < 0.5
        and row.rho_r_hat < 1.01
        and row.standard_ess > 1000
    )
    assert "6 of 120 observations" in report.verdict and "pulled by y[" in report.verdict
    assert report.verdict.count("run converged") == 2 and "b[<b>]" in str(report)
    assert "<script>" not in report._repr_html_() and "b[&lt;b&gt;]" in report._repr_html_()


def test_clean_data_move_nothing():
    assert (
        "No conclusion moved"
        in rb.compare(scenarios.linear_model, CASE.drop_outliers(), progress_bar=False).verdict
    )


def test_outliers_carry_the_users_labels(report):
    table = rb.outliers(report.rho)
    assert set(table.label[:6]) == set(NAMES[:6]) and table.probability.is_monotonic_decreasing
    with pytest.raises(rb.ModelError, match="rho=True"):
        rb.outliers(report.standard)


def test_an_existing_student_t_fit_can_be_the_other_side(report):
    mcmc = MCMC(
        NUTS(partial(scenarios.linear_model, noise=scenarios.sample_student_noise)),
        num_warmup=200,
        num_samples=300,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(SEED), **CASE.data)
    table = rb.compare(report.rho, mcmc).table
    assert table.standard_mean["a"] == pytest.approx(
        float(mcmc.get_samples()["a"].mean()), abs=1e-5
    )


def test_a_report_is_made_when_standard_bayes_cannot_start():
    case = scenarios.make_poisson_case(np.random.default_rng(0))
    case.data["y"][5] = -1
    report = rb.compare(case.model, case.data, progress_bar=False)
    assert report.standard is None and "cannot start" in str(report) and "index 5" in report.verdict
    assert report.plot().axes


def test_a_thousand_parameters_stay_readable():
    def make_fit(shift):
        values = np.random.default_rng(0).normal(size=(2, 100, 1000)) + shift * (
            np.arange(1000) == 777
        )
        return make_container(
            {
                "posterior": xr.Dataset({"w": (("chain", "draw", "k"), values)}),
                "sample_stats": xr.Dataset(),
            },
            {},
        )

    text = str(rb.compare(make_fit(0), make_fit(3)))
    assert len(text.splitlines()) < 30 and "w[777]" in text.splitlines()[1]


def test_predictions_and_held_out_scores(report):
    new = rb.predict(report.rho, scenarios.linear_model, {"X": [[0, 0, 0], [0, 0, 10]]}).y
    np.testing.assert_allclose(new.mean(("chain", "draw")), [1, 21], rtol=0.25)
    test, fits = (
        scenarios.make_linear_case(np.random.default_rng(1), n=120).data,
        {"rho": report.rho, "standard": report.standard},
    )
    before = rb.held_out(fits, scenarios.linear_model, test)
    test["y"][0] = 1e4
    after = rb.held_out(fits, scenarios.linear_model, test)
    assert list(after.index) == ["rho", "standard"] and after.log_score.idxmax() == "standard"
    assert (before.score - after.score).abs().max() < 0.05


def test_scoped_site_names_can_be_stored_and_predicted(tmp_path):
    model = handlers.scope(scenarios.location_model, "lab")
    result = fit_model(model, (CASE.data["y"],))
    result.to_netcdf(tmp_path / "scoped")
    assert set(result.posterior) == {"lab.mu", "lab.sigma"}
    assert rb.predict(result, model)["lab.y"].shape == (4, 1000)
    assert rb.plots.bands(rb.compare(result), site="lab/y").axes[0].get_ylabel() == "lab.y"


def test_held_out_refuses_models_that_are_missing_or_observe_other_values(report):
    fits, model = {"a": report.rho, "b": report.standard}, scenarios.linear_model
    with pytest.raises(rb.ModelError, match=r"no entry for the fits \['b'\]"):
        rb.held_out(fits, {"a": model}, CASE.data)
    with pytest.raises(rb.ModelError, match="same values"):
        rb.held_out(fits, {"a": model, "b": lambda X, y: model(X, 2 * y)}, CASE.data)


def test_every_plot_draws_its_content(report):
    texts = {}
    for name, figure in {
        "posteriors": report.plot(),
        "forest": rb.plots.forest(report, ["b"], standardise=True),
        "outliers": rb.plots.outliers(report.rho),
        "bands": rb.plots.bands(report),
        "profile": rb.plots.profile(scenarios.linear_model, DATA, ["sigma"]),
        "sensitivity": rb.plots.sensitivity(
            scenarios.linear_model, DATA, ["a"], betas=(2, 4), floors=(1, 10), progress_bar=False
        ),
    }.items():
        figure.canvas.draw()
        texts[name] = {text.get_text() for text in figure.findobj(plt.Text)}
        plt.close(figure)
    assert r"b[$\x$]" in texts["posteriors"] & texts["forest"] and NAMES[1] in texts["outliers"]
    assert (
        "flagged" in texts["bands"] and "sigma" in texts["profile"] and "β" in texts["sensitivity"]
    )


def test_sensitivity_to_beta_is_a_square_root():
    table = rb.sensitivity(
        scenarios.linear_model, DATA, betas=(4, 16), floors=(1,), progress_bar=False
    )
    first, second = table.query("setting == 'beta' and parameter == 'a'").sd
    assert first / second == pytest.approx(2, rel=0.12)


def test_arviz_works_on_a_fit():
    result = fit_model(scenarios.location_model, (CASE.data["y"][6:],), num_samples=200)
    assert list(az.summary(result).index) == ["mu", "sigma"] and az.loo(result).n_data_points == 114
    for plot in (az.plot_trace, az.plot_rank, az.plot_pair, az.plot_energy, az.plot_ppc_dist):
        plot(result)
        assert plt.gcf().axes
        plt.close("all")


def test_fits_survive_netcdf_and_pickle(report, tmp_path):
    for name in ("rho", "standard"):
        getattr(report, name).to_netcdf(tmp_path / name)
    opened = rb.compare(az.from_netcdf(tmp_path / "rho"), az.from_netcdf(tmp_path / "standard"))
    assert opened.verdict == report.verdict and dict(opened.rho.attrs) == dict(report.rho.attrs)
    pd.testing.assert_frame_equal(rb.outliers(opened.rho), rb.outliers(report.rho))
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(report.rho)).posterior_predictive.y,
        opened.rho.posterior_predictive.y,
    )


@pytest.mark.parametrize("writer", ["arviz0", "arviz1"])
def test_stored_fits_of_format_1_open(writer, tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "data" / f"format1_{writer}.nc", tmp_path)
    stored = az.from_netcdf(path)
    assert (
        stored.attrs["format_version"] == 1
        and stored.attrs["beta"] == 4
        and stored.attrs["sup_gap"] < 0.05
    )
    assert get_flagged_rows(stored) == {1, 53} and stored.rho.y_log_floor.shape == (66,)
    assert rb.compare(stored, stored).table["shift"].abs().max() == 0
    stored.posterior.attrs["format_version"] = 2
    with pytest.raises(rb.ModelError, match="Upgrade"):
        rb.outliers(stored)


def test_a_shift_without_outliers_is_still_put_down_to_observations():
    y = stats.norm.ppf(make_midpoint_quantiles(30))
    robust = fit_model(known_scale_model, (np.r_[y, 3.0],))
    verdict = rb.compare(robust, fit_model(known_scale_model, (np.r_[y, 9.0],), rho=False)).verdict
    assert "0 of 31" in verdict and "pulled by y[30]" in verdict
