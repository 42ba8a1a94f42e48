import pickle
from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

import rhobayes_numpyro as rb
from tests.support import scenarios
from tests.support.agreement import assert_same_posterior
from tests.support.fitting import NO_BACKGROUND, SEED, fit_model, get_draws, get_flagged_rows
from tests.support.models import CONTAMINATED_Y

variational = partial(rb.variational, seed=SEED, progress_bar=False)


def assert_agrees(result, sampled):
    assert_same_posterior(get_draws(result), get_draws(sampled), 0.05, 0.04)


@pytest.mark.parametrize("guide", ["full-rank", "mean-field"])
@pytest.mark.parametrize("rho", [True, NO_BACKGROUND])
def test_it_agrees_with_sampling(guide, rho):
    case = scenarios.make_linear_case(
        np.random.default_rng(0), share=0.05, shift=7 if rho is True else 0
    )
    result = variational(case.model, case.data, rho, guide=guide)
    assert_agrees(result, fit_model(case.model, case.data, rho=rho))
    assert rho is not True or get_flagged_rows(result) == set(range(10))


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_a_skewed_posterior_is_not_left_at_its_peak():
    case = scenarios.make_location_case(np.random.default_rng(0), n=30)
    result = variational(case.model, case.data, num_samples=4000)
    assert result.attrs["num_steps"] > 0
    assert_agrees(result, fit_model(case.model, case.data))


def test_pareto_k_says_when_to_sample():
    def ridge(y):
        a, b = numpyro.sample("a", dist.Normal(0, 3)), numpyro.sample("b", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(a + b), obs=y)

    with pytest.warns(rb.RhoWarning, match="Pareto k"):
        variational(ridge, (CONTAMINATED_Y,), guide="mean-field", num_samples=4000)


@pytest.fixture(scope="module")
def large_fit():
    case = scenarios.make_linear_case(np.random.default_rng(0), n=20_000, share=0.05, shift=10)
    return case, variational(case.model, case.data)


def test_large_data_agree_with_sampling(large_fit):
    case, result = large_fit
    sampled = fit_model(case.model, case.data)
    assert result.attrs["num_steps"] == 0  # the Normal approximation needed no optimisation
    assert_agrees(result, sampled)
    assert get_flagged_rows(result) == get_flagged_rows(sampled) >= set(range(1000))


def test_every_draw_of_large_data_has_its_statistic(large_fit, tmp_path):
    case, result = large_fit
    stats, draw = result.sample_stats, result.posterior.isel(chain=0, draw=777)
    psi = rb.statistic(case.model, case.data)({name: v.values for name, v in draw.items()})
    assert float(stats.psi[0, 777]) == pytest.approx(float(psi), abs=0.05)
    assert float(stats.lp.std()) == pytest.approx(np.sqrt(5 / 2), rel=0.15)  # half a χ² on d = 5
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stats)).psi, stats.psi)
    stats.to_netcdf(tmp_path / "stats")
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "stats").lp, stats.lp)


def test_a_model_without_gradients_is_sent_to_sample():
    def edge(y):
        numpyro.sample("y", dist.Uniform(-3, numpyro.sample("top", dist.Uniform(0, 20))), obs=y)

    with pytest.raises(rb.ModelError, match="variational needs gradients.*Use sample"):
        variational(edge, (np.linspace(0, 2, 30),))
