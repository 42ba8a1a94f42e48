"""Designs in which outliers mask themselves, or good data look like outliers."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import rhobayes_numpyro as rb
from rhobayes_numpyro.contamination.pilot import fit_bayes_pilot, fit_pilots
from rhobayes_numpyro.inference.fit_warnings import list_draw_warnings, list_target_warnings
from rhobayes_numpyro.inference.prepare import prepare_target
from rhobayes_numpyro.model.reader import read_model
from rhobayes_numpyro.numerics.compilation import limit_blas_threads
from tests.support import scenarios
from tests.support.agreement import assert_mean, assert_moments
from tests.support.fitting import fit_model, fit_pilot, get_flagged_rows


def make_age_case(rng, n=200):
    X, bad = rng.uniform(20, 80, (n, 1)), scenarios.mark_first_rows(n, 0.05)
    y = rng.poisson(np.exp(1 + 0.03 * X[:, 0]))
    X[bad] = 999
    return scenarios.Case(scenarios.poisson_model, {"X": X, "y": y}, {}, bad)


def make_mislabelled_case(rng, n=1000):
    X, bad = rng.normal(size=(n, 1)), scenarios.mark_first_rows(n, 0.03)
    y = rng.binomial(1, 1 / (1 + np.exp(-3 * X[:, 0])))
    X[bad], y[bad] = 3.5, 0
    return scenarios.Case(scenarios.logistic_model, {"X": X, "y": y}, {}, bad)


def make_near_cluster_case(rng, n=2000):
    """Its nearest points pass for good ones, and can pull the fit on to the others."""
    return scenarios.make_linear_case(rng, n, share=0.05, shift=16, leverage=10)


def make_few_sentinels_case(rng, n=30_000):
    case = scenarios.make_linear_case(rng, n, share=0.001)
    case.data["y"] -= 0.9 * case.data["X"][:, 0]
    case.data["X"][case.is_outlier, 0] = -999
    return case


def heteroscedastic_model(x, y):
    c = numpyro.sample("c", dist.Normal(0, 2).expand([2]))
    numpyro.sample("y", dist.Normal(0, jnp.exp(c[0] + c[1] * x)), obs=y)


def make_scale_sentinel_case(rng, n=300):
    x, bad = rng.normal(size=n), scenarios.mark_first_rows(n, 0.05)
    y = np.exp(0.6 * x) * rng.normal(size=n)
    return scenarios.Case(heteroscedastic_model, {"x": np.where(bad, 99, x), "y": y}, {}, bad)


CASES = {
    "next to zero": scenarios.make_near_zero_case,
    "exactly zero": partial(scenarios.make_near_zero_case, value=0),
    "sentinels that overflow a Gamma": partial(scenarios.make_skewed_sentinel_case, value=-999),
    "sentinels that widen a Gamma": scenarios.make_skewed_sentinel_case,
    "sentinels in the scale": make_scale_sentinel_case,
    "clean, small and very skewed": partial(scenarios.make_gamma_case, n=60, shape=0.2),
    "a few sentinels among many rows": make_few_sentinels_case,
    "a far cluster at 6σ": make_near_cluster_case,
    "nearly half, large": partial(scenarios.make_linear_case, n=6000, share=0.45, shift=10),
    "sentinels": partial(scenarios.make_sentinel_case, share=0.2),
    "sentinels, large": partial(scenarios.make_sentinel_case, n=6000, p=8),
    "sentinels under a log link": make_age_case,
    "far cluster": partial(scenarios.make_cluster_case, n=200),
    "far cluster beside a good one": partial(scenarios.make_cluster_case, n=200, good=0.05),
    "good far cluster": partial(scenarios.make_cluster_case, n=200, share=0, good=0.08),
    "far cluster, large": partial(scenarios.make_cluster_case, n=6000, p=8),
    "rare category": scenarios.make_rare_category_case,
    "rare events": partial(scenarios.make_logistic_case, n=5000, a=-5.7),
    "a mislabelled cluster": make_mislabelled_case,
    "no effect at all": lambda rng: scenarios.make_logistic_case(rng, n=5000, a=0)._replace(
        data={"X": rng.normal(size=(5000, 2)), "y": rng.integers(2, size=5000)}
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_pilot_is_the_fit_without_the_outliers(name):
    distances = []
    for seed in range(5):
        case = CASES[name](np.random.default_rng(seed))
        pilot = fit_pilot(read_model(case.model, case.data))
        oracle = limit_blas_threads(fit_bayes_pilot)(read_model(case.model, case.drop_outliers()))
        distances.append(np.linalg.norm(oracle.approximation.to_z(pilot.approximation.center)))
    assert np.median(distances) < 0.3 and max(distances) < 1.5


def test_a_crowd_of_outliers_is_not_taken_for_a_skewed_gamma():
    for seed in (8, 20):  # where the evidence for the two is closest, of 100
        case = scenarios.make_gamma_case(np.random.default_rng([2027, seed]), share=0.3, shift=6)
        pilot = fit_pilot(read_model(case.model, case.data))
        assert np.mean((pilot.outlier_log_odds > 0) == case.is_outlier) > 0.95


def test_clean_binary_outcomes_are_not_a_steep_link_with_label_noise():
    for seed in range(150):
        case = scenarios.make_logistic_case(np.random.default_rng([101, seed]))
        for pilot in limit_blas_threads(fit_pilots)(read_model(case.model, case.data)):
            assert np.mean(pilot.outlier_log_odds > 0) < 0.05


def wave_model(t, y):
    size, period = (
        numpyro.sample("size", dist.HalfNormal(5)),
        numpyro.sample("period", dist.Uniform(5, 20)),
    )
    mean = size * jnp.sin(2 * np.pi * t / period + numpyro.sample("phase", dist.Uniform(-3.2, 3.2)))
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(2))), obs=y)


@pytest.mark.parametrize(("find", "share"), [(fit_pilot, 0.1), (fit_bayes_pilot, 0)])
def test_the_period_of_a_wave_is_found_among_many_modes(find, share):
    for seed in range(4):
        t = (rng := np.random.default_rng(seed)).uniform(0, 200, 150)
        y = (
            2 * np.sin(2 * np.pi * t / 7.3 + 0.5)
            + rng.normal(0, 0.4, 150)
            + 10 * scenarios.mark_first_rows(150, share)
        )
        pilot = limit_blas_threads(find)(model_data := read_model(wave_model, (t, y)))
        assert model_data.model.constrain(pilot.approximation.center)["period"] == pytest.approx(
            7.3, abs=0.05
        )
        assert not pilot.has_unvisited_modes


def test_more_modes_than_can_be_visited_are_reported():
    t = (rng := np.random.default_rng(0)).uniform(0, 1e4, 150)
    prepared = prepare_target(read_model(wave_model, (t, rng.normal(size=150))), None)
    assert "more modes" in list_target_warnings(prepared, [], 0.0)[0]


def student_model(x, y):
    nu, scale = (
        numpyro.sample("nu", dist.Gamma(2, 0.1)),
        numpyro.sample("scale", dist.HalfNormal(5)),
    )
    numpyro.sample("y", dist.StudentT(nu, scenarios.sample_predictor(x), scale), obs=y)


def ordinal_model(x, y):
    spread = dist.Normal(0, 3).expand([3])
    cuts = numpyro.sample(
        "cuts", dist.TransformedDistribution(spread, dist.transforms.OrderedTransform())
    )
    numpyro.sample(
        "y", dist.OrderedLogistic(numpyro.sample("b", dist.Normal(0, 5)) * x[:, 0], cuts), obs=y
    )


SHAPED = {
    "t(2)": (student_model, 2000, lambda rng, x: x + rng.standard_t(2, len(x))),
    "t(8)": (student_model, 17_000, lambda rng, x: x + rng.standard_t(8, len(x))),
    "ordinal": (
        ordinal_model,
        2000,
        lambda rng, x: np.digitize(x + rng.logistic(size=len(x)), [-1, 0, 2]),
    ),
}


@pytest.mark.parametrize("name", SHAPED)
def test_a_shape_parameter_does_not_turn_its_own_tail_into_outliers(name):
    model, n, respond = SHAPED[name]
    for seed in range(2):
        x = (rng := np.random.default_rng(seed)).normal(size=n)
        model_data = read_model(model, (x[:, None], respond(rng, x)))
        assert np.mean(fit_pilot(model_data).outlier_log_odds > 0) < 0.001


def test_a_small_category_follows_its_majority():
    for seed in range(6):
        rng, n = np.random.default_rng(seed), 17_000
        level = np.r_[np.repeat(np.arange(1, 9), 9), np.zeros(n - 72, int)]
        means = rng.normal(0, 6, 9)
        bad = (np.arange(n) % 9 < 2) & (level > 0) | (rng.random(n) < 0.08) & (level == 0)
        order = rng.permutation(n)
        y = (means[level] + rng.normal(size=n) + 12 * bad)[order]
        model_data = read_model(vague_model, (np.eye(9)[level[order]], y))
        assert np.abs(fit_pilot(model_data).approximation.center[:9] - means).max() < 2


def vague_model(X, y, width=100.0):
    b = numpyro.sample("b", dist.Normal(0, width).expand([X.shape[1]]))
    numpyro.sample("y", dist.Normal(X @ b, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


def test_a_far_level_is_kept_when_the_pilot_is_sampled():
    rng, level = np.random.default_rng(0), np.repeat(np.arange(20), 3)
    means = np.r_[200, rng.normal(50, 3, 19)]
    result = fit_model(
        vague_model, {"X": np.eye(20)[level], "y": means[level] + rng.normal(size=60)}
    )
    assert not get_flagged_rows(result) & {0, 1, 2}
    assert_mean(result.posterior.b[..., 0], 200, 2.5)


def make_single_row_category():
    X = np.c_[np.ones(100), np.arange(100) == 0]
    return {"X": X, "y": X @ [1, 30] + np.random.default_rng(0).normal(size=100)}


def test_a_category_of_one_row_gives_the_ordinary_posterior():
    data = make_single_row_category()
    b = fit_model(vague_model, data).posterior.b[..., 1]
    assert_moments(b, data["y"][0] - data["y"][1:].mean(), data["y"][1:].std(), bias=0.08)


def test_a_parameter_that_drifts_to_its_prior_is_reported():
    with pytest.warns(rb.RhoWarning) as caught:
        fit_model(vague_model, make_single_row_category(), rho=rb.Rho(beta=0.5))
    assert any("few observations inform site 'b'" in str(w.message) for w in caught)


def test_chains_that_disagree_are_reported():
    prepared = prepare_target(read_model(vague_model, make_single_row_category()), None)
    chains = prepared.approximation.draw_points(np.random.default_rng(0), 800).reshape(4, 200, 3)
    assert not list_draw_warnings(prepared, chains, 0.0)
    chains[0, :, -1] += 5 * prepared.approximation.sd[-1]
    assert "disagree about site 'sigma'" in list_draw_warnings(prepared, chains, 0.0)[0]
    assert not list_draw_warnings(prepared, chains[1:2], 0.0)
    single = chains[:2].reshape(1, 400, 3)
    assert "disagree about site 'sigma'" in list_draw_warnings(prepared, single, 0.0)[0]


@pytest.mark.parametrize("rho", [True, False])
def test_many_centred_groups_stay_out_of_the_funnel(rho):
    case = scenarios.make_intercepts_case(np.random.default_rng(0), 900, 150)
    tau = fit_model(
        partial(scenarios.intercepts_model, centered=True), case.data, rho=rho, num_samples=200
    ).posterior.tau
    np.testing.assert_allclose(tau.mean("draw"), 1, atol=0.2)


def grouped_count_model(group, groups, y):
    prior = dist.Normal(
        numpyro.sample("m", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(3))
    )
    numpyro.sample(
        "y", dist.Poisson(jnp.exp(numpyro.sample("u", prior.expand([groups]))[group])), obs=y
    )


@pytest.mark.parametrize(("groups", "size"), [(60, 8), (150, 1)])
def test_groups_far_from_the_median_are_kept(groups, size):
    for seed in range(2):
        rng, group = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
        y = rng.poisson(np.exp(rng.normal(2, 2, groups))[group])
        pilot = fit_pilot(read_model(grouped_count_model, (group, groups, y)))
        assert np.sum(pilot.outlier_log_odds > 0) <= 2


def test_a_small_component_is_not_dropped_with_the_outliers():
    def model(y):
        parts = dist.Normal(
            numpyro.sample("means", dist.Normal(0, 20).expand([3])),
            numpyro.sample("scales", dist.LogNormal().expand([3])),
        )
        shares = dist.Categorical(numpyro.sample("shares", dist.Dirichlet(jnp.ones(3))))
        numpyro.sample("y", dist.MixtureSameFamily(shares, parts), obs=y)

    rng, sizes = np.random.default_rng(0), [165, 85, 30]
    good = rng.normal(np.repeat([0, 6, 15], sizes), np.repeat([0.5, 1, 2], sizes))
    y = np.r_[rng.choice([-1, 1], 20) * rng.uniform(50, 500, 20), good]
    pilot = fit_pilot(read_model(model, (y,)))
    np.testing.assert_array_equal(np.flatnonzero(pilot.outlier_log_odds > 0), range(20))


FEATURES = {
    "saturating": lambda x, w: np.tanh(np.c_[3 * x + 2, x / 2, 1 - x]),
    "powers": lambda x, w: np.c_[x, x**2, x**3],
    "interaction": lambda x, w: np.c_[x, w, x * w],
    "heavy-tailed": lambda x, w: np.c_[x, np.sinh(w), np.sinh(x[::-1])],
}


@pytest.mark.parametrize("name", FEATURES)
def test_clean_features_with_far_values_and_no_effect_are_not_faults(name):
    counts = []
    for seed in range(5):
        x, w, noise = np.random.default_rng(seed).normal(size=(3, 200))
        features = FEATURES[name](x, w)
        pilot = fit_pilot(read_model(scenarios.linear_model, (features, features[:, 0] + noise)))
        counts.append(np.sum(pilot.outlier_log_odds > 0))
    assert np.sum(np.array(counts) > 2) <= 1


def test_pruning_keeps_the_best_fit_when_a_duplicate_has_the_higher_evidence():
    # Its Hessians rank two equal fits unlike their objectives.
    rng = np.random.default_rng([101, 38])
    case = scenarios.make_linear_case(rng, n=1000, p=49, share=0.1, shift=20)
    np.testing.assert_array_equal(
        fit_pilot(read_model(case.model, case.data)).outlier_log_odds > 0, case.is_outlier
    )
