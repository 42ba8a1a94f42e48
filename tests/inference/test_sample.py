import logging
import os
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from tqdm import tqdm

import rhobayes_numpyro as rb
from tests.support import scenarios
from tests.support.agreement import assert_moments
from tests.support.fitting import fit_model, get_flagged_rows
from tests.support.models import CONTAMINATED_Y, doubled_model, known_scale_model
from tests.support.reference import compute_moments, compute_suprema, make_midpoint_quantiles


@pytest.mark.parametrize("double", [False, True])
def test_a_fit_holds_everything(double):
    with jax.enable_x64(double):
        result = fit_model(
            doubled_model,
            {"y": CONTAMINATED_Y},
            coords={"row": np.arange(100) + 1},
            dims={"y": ["row"]},
        )
    mu = result.posterior.mu.values
    assert mu.shape == (4, 1000) and mu.dtype == (np.float64 if double else np.float32)
    np.testing.assert_allclose(result.posterior.twice, 2 * mu)
    np.testing.assert_allclose(
        result.log_likelihood.y, stats.norm.logpdf(CONTAMINATED_Y - mu[..., None]), rtol=1e-5
    )
    np.testing.assert_allclose(result.observed_data.y.sel(row=100), 8)
    assert float(result.posterior_predictive.y.std()) == pytest.approx(1, abs=0.02)
    assert {"lp", "diverging", "energy", "tree_depth"} < set(result.sample_stats)
    assert (
        result.attrs["beta"] == 4
        and result.attrs["background"] == "auto"
        and result.attrs["sup_gap"] < 0.04
    )
    rows = [
        np.logaddexp(stats.norm.logpdf(CONTAMINATED_Y - m[:, None]), result.rho.y_log_floor.values)
        for m in (mu[0, :50], np.linspace(-1, 1, 2001))
    ]
    np.testing.assert_allclose(result.sample_stats.psi[0, :50], compute_suprema(*rows), atol=0.01)


@pytest.mark.parametrize(
    ("rho", "floor"),
    [
        (rb.Rho(background=0.002), np.log(0.002)),
        (
            rb.Rho(background={"y": dist.Cauchy(0, 5)}, share=0.1),
            stats.cauchy(0, 5).logpdf(CONTAMINATED_Y) - np.log(9),
        ),
        (rb.Rho(beta=1.0, background=0.002, competitor=rb.SoftMax()), np.log(0.002)),
    ],
)
def test_fixed_backgrounds_match_quadrature(rho, floor):
    grid = np.linspace(-1.2, 1.2, 601)
    psi = compute_suprema(np.logaddexp(stats.norm.logpdf(CONTAMINATED_Y - grid[:, None]), floor))
    assert_moments(
        fit_model(known_scale_model, (CONTAMINATED_Y,), rho=rho, num_samples=2000).posterior.mu,
        *compute_moments(grid, -(grid**2) / 8 - rho.beta * psi),
    )


def test_rho_false_is_the_conjugate_posterior():
    assert_moments(
        fit_model(doubled_model, (CONTAMINATED_Y,), rho=False).posterior.mu,
        CONTAMINATED_Y.sum() / 100.25,
        100.25**-0.5,
    )


def test_the_seed_decides_the_draws():
    first, again, other = (
        fit_model(doubled_model, (CONTAMINATED_Y,), seed=seed).posterior.mu.values
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("make", [scenarios.make_linear_case, scenarios.make_intercepts_case])
def test_a_second_fit_compiles_nothing(make, caplog):
    first, second = (
        make(np.random.default_rng(0)),
        make(np.random.default_rng(1), share=0.1, shift=9),
    )
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fit_model(first.model, first.data)
        assert "XLA compilation" in caplog.text
        caplog.clear()
        result = fit_model(
            lambda **data: second.model(**data), second.data, num_samples=700, seed=5
        )
    assert "XLA compilation" not in caplog.text
    assert get_flagged_rows(result) == set(np.flatnonzero(second.is_outlier))


def test_large_data_use_one_step_hmc_and_an_on_demand_log_likelihood():
    y = np.r_[stats.norm.ppf(make_midpoint_quantiles(20_000)), [9] * 500]
    result = fit_model(scenarios.location_model, (y,))
    assert result.attrs["sampler"] == "hmc"
    assert_moments(result.posterior.mu, 0, 20_000**-0.5)
    assert_moments(result.posterior.sigma, 1, 40_000**-0.5)
    draw = result.posterior.isel(chain=1, draw=7)
    np.testing.assert_allclose(
        result.log_likelihood.y[1, 7, :9], stats.norm(draw.mu, draw.sigma).logpdf(y[:9]), rtol=1e-5
    )


def test_an_interrupted_run_leaves_the_process_usable(monkeypatch):
    expected = fit_model(doubled_model, (CONTAMINATED_Y,)).posterior.mu.values

    def interrupt(self, count):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tqdm, "update", interrupt)
        rb.sample(doubled_model, (CONTAMINATED_Y,))
    assert np.array_equal(fit_model(doubled_model, (CONTAMINATED_Y,)).posterior.mu, expected)


def test_a_posterior_below_float32_resolution_is_reported():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(3e6, 10))), obs=y)

    with pytest.warns(rb.RhoWarning) as caught:
        fit_model(model, (3e6 + CONTAMINATED_Y,), num_samples=100)
    assert any("enable_x64" in str(w.message) for w in caught)


def test_importing_changes_no_jax_setting_and_starts_no_backend():
    code = (
        "import jax, numpyro; before = dict(jax.config.values); import rhobayes_numpyro;"
        "assert before.items() <= jax.config.values.items();"
        "numpyro.set_host_device_count(3); assert jax.local_device_count() == 3"
    )
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
