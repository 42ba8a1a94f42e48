"""The options of `sample` take effect, and the statistics that it records are true."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import init_to_uniform, init_to_value
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro import validation
from rhobayes_numpyro.inference.chain_sampling import run_warmup
from rhobayes_numpyro.inference.prepare import prepare_target
from rhobayes_numpyro.mcmc.chains import init_chains, run_chains
from rhobayes_numpyro.mcmc.transitions import Algorithm, Sampler
from rhobayes_numpyro.model.reader import read_model
from rhobayes_numpyro.numerics.gaussian import GaussianApproximation
from rhobayes_numpyro.supremum import refinement
from tests.support.agreement import assert_moments
from tests.support.fitting import fit_model
from tests.support.models import CONTAMINATED_Y, NOISE, known_scale_model
from tests.support.reference import compute_contrast

MOMENTS = NOISE.sum() / 100.25, 100.25**-0.5


def test_target_accept_prob_is_the_sampler_s():
    assert (
        fit_model(known_scale_model, (NOISE,), target_accept_prob=0.99).attrs["target_accept_prob"]
        == 0.99
    )


def test_max_tree_depth_limits_the_trees():
    found = fit_model(known_scale_model, (NOISE,), max_tree_depth=1).sample_stats
    assert (found.n_steps == 1).all() and found.reached_max_tree_depth.all()


def test_chains_start_at_the_strategy_s_point_unless_it_is_in_the_flat_region(monkeypatch):
    starts = []

    def record_start(prepared, chains, *arguments):
        starts.append(chains.theta)
        return run_warmup(prepared, chains, *arguments)

    monkeypatch.setattr("rhobayes_numpyro.inference.solution_sampling.run_warmup", record_start)
    for strategy in (init_to_value(values={"mu": 0.2}), init_to_uniform(radius=50)):
        assert_moments(
            fit_model(known_scale_model, (NOISE,), init_strategy=strategy).posterior.mu, *MOMENTS
        )
    np.testing.assert_allclose(starts[0], 0.2, rtol=1e-6)
    assert np.abs(starts[1]).max() < 1


def test_a_random_strategy_leaves_one_target_for_all_seeds():
    first, second = (
        fit_model(known_scale_model, (CONTAMINATED_Y,), init_strategy=init_to_uniform, seed=seed)
        for seed in (1, 2)
    )
    np.testing.assert_array_equal(first.rho.y_log_floor, second.rho.y_log_floor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_chains": 10**6}, "num_chains must be at most 1,000"),
        ({"num_warmup": 10**9}, "num_warmup must be at most 1,000,000"),
        ({"target_accept_prob": 1}, "target_accept_prob must be below 1"),
        ({"max_tree_depth": 0}, "max_tree_depth"),
        ({"init_strategy": init_to_value(values={"mu": np.ones(2)})}, "site 'mu'.*shape"),
        ({"init_strategy": init_to_value(values={"mu": np.nan})}, "site 'mu'.*support"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(rb.ModelError, match=message):
        fit_model(known_scale_model, (NOISE,), **options)


def test_thinned_chains_count_every_divergence_and_every_step():
    prepared = prepare_target(read_model(known_scale_model, (NOISE,), False), None)
    # The approximation is so wide that steps diverge.
    approximation = GaussianApproximation(
        prepared.approximation.center, 30 * prepared.approximation.factor
    )

    def draw_thinned(count, thin):
        chains = init_chains(Sampler(Algorithm.NUTS), approximation, np.zeros((4, 1)))
        rng = np.random.default_rng(0)
        return run_chains(chains._replace(step_size=0.1), prepared.target, count, rng, thin=thin)[1]

    every, thinned = draw_thinned(200, 1), draw_thinned(100, 2)
    assert thinned.stats.diverging.sum() == every.stats.diverging.sum() > 10
    assert thinned.stats.n_steps.sum() == every.stats.n_steps.sum()
    assert thinned.divergence_rate == pytest.approx(every.divergence_rate)


def test_draws_that_are_discarded_count_as_warm_up(monkeypatch):
    assert (
        fit_model(known_scale_model, (NOISE,), rho=False, num_warmup=50).attrs["num_warmup"] == 50
    )
    answers = iter([True, False])
    monkeypatch.setattr(refinement, "needs_refinement", lambda prepared: next(answers))
    monkeypatch.setattr(refinement, "refine_competitor", lambda prepared, rng: prepared)
    result = fit_model(known_scale_model, (NOISE,), rho=False, num_warmup=50)
    assert result.attrs["num_warmup"] == 50 + 1000 + 150


def make_finite(levels):
    def model(y):
        index = numpyro.sample("index", dist.DiscreteUniform(0, len(levels) - 1))
        numpyro.sample("y", dist.Normal(jnp.asarray(levels)[index]), obs=y)

    return model


def test_the_gap_of_a_finite_model_is_measured():
    rho = rb.Rho(background=None, competitor=rb.Grid({"index": [0]}))
    with pytest.warns(rb.RhoWarning, match="harder search"):
        result = fit_model(make_finite([3.0, 0.0]), (NOISE,), rho=rho)
    assert result.attrs["sup_gap"] == pytest.approx(
        4 * -compute_contrast(stats.norm.logpdf(NOISE), stats.norm(3).logpdf(NOISE)), rel=1e-3
    )


def test_the_gap_of_a_potential_is_measured_where_the_competitor_is_the_posterior(monkeypatch):
    monkeypatch.setattr(
        "rhobayes_numpyro.supremum.prepared._can_competitor_overfit", lambda *_: True
    )
    assert 0 < rb.potential(known_scale_model, (NOISE,)).sup_gap < 0.1


def test_sensitivity_varies_the_settings_that_it_is_given():
    table = rb.sensitivity(
        known_scale_model, (NOISE,), [4], [100], rho=rb.Rho(beta=16), progress_bar=False
    )
    assert list(table.sd) == pytest.approx([0.1, 0.05], rel=0.25)


def test_selection_does_not_depend_on_the_order_of_the_dict():
    models = {"near": make_finite([0.0, 0.1]), "far": make_finite([0.05, -0.2])}
    first, second = (
        rb.select(dict(items), (NOISE,), progress_bar=False)
        for items in (models.items(), reversed(models.items()))
    )
    assert list(second.probabilities.index) == list(second.fits) == ["far", "near"]
    pd.testing.assert_series_equal(
        first.probabilities, second.probabilities[::-1], check_exact=True
    )


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/docker/id", "memory/memory.limit_in_bytes")],
)
def test_the_memory_check_reads_the_limit_of_a_container(membership, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("1000000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(validation, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(validation, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(validation, "get_memory_limit", validation.get_memory_limit.__wrapped__)
    with pytest.raises(rb.ModelError, match="half of the 1.0 GB"):
        fit_model(known_scale_model, (NOISE,), num_samples=10**6)
