"""The diagnosis of the flagged rows, in the fit, the warnings, the verdict and the figure."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import rhobayes_numpyro as rb
from tests.support import scenarios
from tests.support.diagnosis_cases import CASES, get_diagnosis
from tests.support.fitting import fit_model, get_flagged_rows
from tests.support.models import NOISE, X, line_model

WARNED = ("Student-t", "Log-Normal", "A variance", "50 consecutive")


def fit_quietly(model, data):
    """The fit, and the text of the warnings that it gave."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        return fit_model(model, data, num_samples=100), [str(w.message) for w in caught]


@pytest.mark.parametrize("name", CASES)
def test_each_kind_is_told_apart_and_only_tails_are_warned_of(name):
    make, expected = CASES[name]
    results = [fit_quietly(*make(np.random.default_rng(seed))) for seed in range(3)]
    right = [pair for pair in results if get_diagnosis(pair[0]) in expected]
    assert len(right) >= 2
    for result, messages in right:
        assert bool(result.attrs["diagnosis"]) == (expected != {"none"})
        assert (result.attrs["diagnosis"] in messages) == name.startswith(WARNED)


def test_the_verdict_gives_a_tails_share_of_the_rows_and_of_the_total(tmp_path):
    model, data = CASES["Log-Normal data under a Gamma"][0](np.random.default_rng(0))
    result, _ = fit_quietly(model, data)
    rows = list(get_flagged_rows(result))
    total_share = data["y"][rows].sum() / data["y"].sum()
    result.to_netcdf(tmp_path / "fit.nc")
    stored = az.from_netcdf(tmp_path / "fit.nc")
    assert stored.rho.y_residual.attrs["total_share"] == pytest.approx(total_share, rel=1e-4)
    verdict = rb.compare(stored).verdict
    assert (
        f"{len(rows) / 500:.0%} of the rows, which hold {total_share:.0%} of the total" in verdict
    )
    assert verdict.count("describe the bulk") == 1 and "use a log-Normal" in verdict


def test_sentinels_are_put_down_to_their_covariate_without_a_warning():
    case = scenarios.make_sentinel_case(np.random.default_rng(0), n=500)
    result, messages = fit_quietly(case.model, case.data)
    assert "far values of the covariate of b[0]" in result.attrs["diagnosis"] and not messages


def test_a_table_sorted_by_its_response_has_no_pattern_in_time():
    y = np.sort(np.random.default_rng(0).lognormal(size=500))
    assert get_diagnosis(fit_quietly(scenarios.location_model, (y,))[0]) == "upper tail"


def test_the_verdict_names_sites_that_are_unprotected_or_not_in_the_table():
    def model(x, y):
        line_model(x, y)
        numpyro.deterministic("curve", np.arange(3000.0))
        numpyro.sample(
            "other", dist.Normal(numpyro.sample("m", dist.Normal())), obs=y, infer={"rho": False}
        )

    verdict = rb.compare(fit_model(model, (X, NOISE))).verdict
    assert "ordinary likelihood: other." in verdict and "2,000 elements: curve." in verdict
    assert "run converged" in verdict and "trust" not in verdict


def test_residuals_of_counts_are_standard_normal_and_are_drawn():
    case = scenarios.make_poisson_case(np.random.default_rng(0), n=500, share=0.01, shift=200)
    result = fit_model(case.model, case.data, num_samples=100)
    z = result.rho.y_residual.values
    assert stats.kstest(z[~case.is_outlier], "norm").pvalue > 1e-3 and z[case.is_outlier].min() > 20
    quantiles, against = rb.plots.residuals(result, case.data["X"][:, 0]).axes
    np.testing.assert_array_equal(quantiles.lines[1].get_ydata(), np.sort(z[case.is_outlier]))
    assert set(against.lines[1].get_xdata()) == set(case.data["X"][case.is_outlier, 0])
    assert rb.plots.residuals(result).axes[1].get_xlabel() == "Fitted value"
    with pytest.raises(rb.ModelError, match="x has 3 values"):
        rb.plots.residuals(result, [1, 2, 3])
    with pytest.raises(rb.ModelError, match="Choose from"):
        rb.plots.residuals(result, site="z")
    plt.close("all")
