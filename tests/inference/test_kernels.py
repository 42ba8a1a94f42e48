import inspect
import pickle

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, Predictive, init_to_median
from numpyro.infer.hmc import HMCState
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.inference.kernel_state import RhoState
from tests.support.agreement import assert_moments
from tests.support.fitting import NO_BACKGROUND, SEED
from tests.support.models import CONTAMINATED_Y, doubled_model, uniform_model
from tests.support.reference import make_midpoint_quantiles

KEY = jax.random.key(SEED)


@pytest.mark.parametrize("jit_model_args", [False, True])
@pytest.mark.parametrize("chain_method", ["sequential", "vectorized"])
def test_each_run_samples_its_own_data(chain_method, jit_model_args):
    mcmc = MCMC(
        rb.RhoNUTS(doubled_model),
        num_warmup=200,
        num_samples=2000,
        num_chains=2,
        chain_method=chain_method,
        jit_model_args=jit_model_args,
        progress_bar=False,
    )
    for shift in (0, 3):
        mcmc.run(KEY, y=CONTAMINATED_Y + shift, extra_fields=("psi", "potential_energy"))
        draws = mcmc.get_samples(group_by_chain=True)
        assert_moments(draws["mu"], shift * 95 / 95.25, 95.25**-0.5)
        assert not np.array_equal(*draws["mu"])
        np.testing.assert_allclose(draws["twice"], 2 * draws["mu"])
    assert float(mcmc.get_extra_fields()["psi"].mean()) == pytest.approx(1 / 8, abs=0.03)


def test_numpyro_and_arviz_tools_work(capsys, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    mcmc = MCMC(rb.RhoNUTS(doubled_model), num_warmup=100, num_samples=200)
    mcmc.warmup(KEY, list(CONTAMINATED_Y))
    mcmc.run(KEY, CONTAMINATED_Y)
    mcmc.print_summary()
    assert "mu" in capsys.readouterr().out and mcmc.sampler.sup_gap < 0.04
    assert Predictive(doubled_model, mcmc.get_samples())(KEY, None)["y"].shape == (200,)
    result = az.from_numpyro(mcmc, log_likelihood=True)
    assert set(result.observed_data) == {"y"} and result.log_likelihood.y.shape == (1, 200, 100)


def test_slice_kernel_samples_a_moving_support():
    mcmc = MCMC(
        rb.RhoSlice(uniform_model, NO_BACKGROUND),
        num_warmup=200,
        num_samples=15_000,
        progress_bar=False,
    )
    mcmc.run(KEY, np.r_[make_midpoint_quantiles(99), 101], extra_fields=("step_size",))
    assert_moments(mcmc.get_samples()["t"], 1.0044, 0.0104)
    assert np.ptp(mcmc.get_extra_fields()["step_size"]) == 0


def make_mcmc(kernel, num_samples=1000, **options):
    return MCMC(kernel, num_warmup=100, num_samples=num_samples, progress_bar=False, **options)


@pytest.mark.parametrize(
    "options", [{}, {"jit_model_args": True, "num_chains": 2, "chain_method": "vectorized"}]
)
def test_a_run_after_warmup_samples_its_own_data(options):
    mcmc = make_mcmc(rb.RhoNUTS(doubled_model), 4000, **options)
    mcmc.warmup(KEY, CONTAMINATED_Y)
    for shift in (1, 9):
        mcmc.run(KEY, CONTAMINATED_Y + shift)
        draws = mcmc.get_samples()
        assert_moments(draws["mu"], shift * 95 / 95.25, 95.25**-0.5)
        np.testing.assert_allclose(draws["twice"], 2 * draws["mu"])
        mcmc.post_warmup_state = mcmc.last_state


def test_a_pickled_mcmc_has_its_draws_and_continues_as_the_original_does():
    mcmc = make_mcmc(rb.RhoNUTS(doubled_model))
    mcmc.run(KEY, CONTAMINATED_Y)
    copy = pickle.loads(pickle.dumps(mcmc))
    assert copy.sampler.sup_gap == mcmc.sampler.sup_gap
    np.testing.assert_array_equal(copy.get_samples()["mu"], mcmc.get_samples()["mu"])
    for one in (mcmc, copy):
        one.post_warmup_state = one.last_state
        one.run(KEY, CONTAMINATED_Y)
    np.testing.assert_array_equal(copy.get_samples()["mu"], mcmc.get_samples()["mu"])
    assert copy.last_state.i == 2100


def test_the_arguments_and_extra_fields_are_those_of_nuts():
    assert (
        inspect.signature(NUTS).parameters.keys() <= inspect.signature(rb.RhoNUTS).parameters.keys()
    )
    assert set(HMCState._fields) <= set(RhoState._fields)
    kernel = rb.RhoNUTS(
        doubled_model,
        step_size=0.3,
        adapt_step_size=False,
        inverse_mass_matrix=np.array([0.02]),
        adapt_mass_matrix=False,
        max_tree_depth=(4, 2),
        init_strategy=init_to_median,
        forward_mode_differentiation=True,
    )
    mcmc = make_mcmc(kernel, 10_000)
    fields = "z.mu", "z_grad.mu", "num_steps", "accept_prob", "mean_accept_prob", "~z.twice"
    mcmc.run(
        KEY,
        CONTAMINATED_Y,
        init_params={"mu": 50.0},
        extra_fields=(*fields, "adapt_state.step_size"),
    )
    extra, draws = jax.device_get((mcmc.get_extra_fields(), mcmc.get_samples()))
    assert set(draws) == {"mu"} and extra["num_steps"].max() == 3
    assert_moments(draws["mu"], 0, 95.25**-0.5)
    assert np.polyfit(extra["z.mu"], extra["z_grad.mu"], 1)[0] == pytest.approx(95.25, rel=0.05)
    assert extra["mean_accept_prob"][-1] == pytest.approx(extra["accept_prob"].mean(), rel=1e-3)
    np.testing.assert_allclose(extra["adapt_state.step_size"], 0.3, rtol=1e-5)
    np.testing.assert_allclose(mcmc.last_state.adapt_state.inverse_mass_matrix["mu",], 0.02, 1e-5)
    assert kernel.postprocess_fn((CONTAMINATED_Y,), {})({"mu": 1.5}) == {"mu": 1.5, "twice": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"potential_fn": abs}, "own potential_fn"),
        ({"step_size": -1.0}, "step_size"),
        ({"max_tree_depth": 99}, "max_tree_depth must be at most 30"),
        ({"init_strategy": "median"}, "init_strategy must be a function"),
        ({"inverse_mass_matrix": np.ones(2), "adapt_mass_matrix": False}, r"shape \(2,\)"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(rb.ModelError, match=message):
        make_mcmc(rb.RhoNUTS(doubled_model, **options)).run(KEY, CONTAMINATED_Y)


def test_arviz_gets_the_log_likelihood_with_labels_summed_out():
    def mixture(y):
        mu = numpyro.sample("mu", dist.Normal(0, 2))
        with numpyro.plate("rows", len(y)):
            label = numpyro.sample("label", dist.Bernoulli(0.05))
            numpyro.sample("y", dist.Normal(mu + 8 * label), obs=y)

    mcmc = make_mcmc(rb.RhoNUTS(mixture, rho=False))
    mcmc.run(KEY, CONTAMINATED_Y)
    result = az.from_numpyro(mcmc, log_likelihood=True)
    residuals = CONTAMINATED_Y - np.asarray(result.posterior.mu)[..., None]
    expected = np.log(0.95 * stats.norm.pdf(residuals) + 0.05 * stats.norm.pdf(residuals - 8))
    np.testing.assert_allclose(result.log_likelihood.y, expected, rtol=1e-4)
    assert np.isnan(mcmc.sampler.sup_gap)
