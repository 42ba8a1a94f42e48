"""Invariances of the solutions, for exact, censored, hurdle and discrete sites."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers, sample
from scipy import special

from rhobayes_numpyro.contamination import em
from rhobayes_numpyro.contamination.pilot import fit_pilots
from rhobayes_numpyro.model.reader import read_model
from rhobayes_numpyro.numerics.compilation import limit_blas_threads
from tests.support.fitting import fit_pilot
from tests.support.random_scenarios import draw_scenario

ROW_COUNT, DISTINCT_COUNT = 120, 80
SITES = {
    "exact": lambda mean, scale, y, unit: dist.Normal(unit * mean, unit * scale),
    "censored": lambda mean, scale, y, unit: dist.LeftCensoredDistribution(
        dist.Normal(unit * mean, unit * scale), y <= 0
    ),
    "hurdle": lambda mean, scale, y, unit: dist.HurdleLogNormal(
        sample("gate", dist.Beta(1, 1)), mean + jnp.log(unit), scale
    ),
    "discrete": lambda mean, scale, y, unit: dist.NegativeBinomial2(jnp.exp(mean), 10 / scale),
}


def model(kind, x, y, weights, unit):
    mean = sample("a", dist.Normal(0, 5)) + sample("b", dist.Normal(0, 5)) * x
    site = SITES[kind](mean, sample("scale", dist.LogNormal(0, 1)), y, unit)
    with handlers.scale(scale=weights):
        sample("y", site, obs=y)


def draw_table(kind, rng):
    """Distinct rows, a tenth of them shifted by 6 sd, and how often each is repeated."""
    x, noise = rng.normal(size=(2, DISTINCT_COUNT))
    noise[:8] += 6
    y = {
        "exact": 1 + x + noise,
        "censored": np.maximum(1 + x + noise, 0),
        "hurdle": np.exp(1 + x + noise) * (np.arange(DISTINCT_COUNT) % 5 < 4),
        "discrete": rng.poisson(np.exp(2 + x / 2 + noise / 3)),
    }[kind]
    return x, y, 1 + rng.multinomial(ROW_COUNT - len(x), np.ones(len(x)) / len(x))


@limit_blas_threads
def summarize_solutions(kind, x, y, weights, unit=1.0):
    """The mean and the sd of θ over the solutions, and each row's outlier probability."""
    pilots = fit_pilots(read_model(model, (kind, x, y, weights, unit)))
    shares = special.softmax([pilot.log_evidence for pilot in pilots])
    mean = shares @ [pilot.approximation.center for pilot in pilots]
    variance = shares @ [
        p.approximation.sd**2 + (p.approximation.center - mean) ** 2 for p in pilots
    ]
    return mean, np.sqrt(variance), shares @ special.expit([p.outlier_log_odds for p in pilots])


@pytest.mark.parametrize("kind", SITES)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**16), unit=st.sampled_from([1e-4, 1e4]))
def test_units_row_order_and_weights_do_not_change_the_solutions(kind, seed, unit):
    x, y, counts = draw_table(kind, rng := np.random.default_rng(seed))
    rows, ones = np.repeat(np.arange(len(x)), counts), np.ones(ROW_COUNT)
    mean, sd, probability = summarize_solutions(kind, x[rows], y[rows], ones)
    order, unit = rng.permutation(ROW_COUNT), 1.0 if kind == "discrete" else unit
    changed = summarize_solutions(
        kind, x[rows][order], (y * type(y[0])(unit))[rows][order], ones, unit
    )
    weighted = summarize_solutions(kind, x, y, counts * 1.0)
    for (other_mean, other_sd, other), indices in ((changed, np.argsort(order)), (weighted, rows)):
        assert np.abs((other_mean - mean) / sd).max() < 0.15
        np.testing.assert_allclose(other_sd, sd, rtol=0.1)
        np.testing.assert_allclose(other[indices], probability, atol=0.1)


def test_the_objective_never_falls_during_the_search(monkeypatch):
    changes, step_em = [], em.step_em

    def record_step(model_data, context, before, moves):
        after, gain = step_em(model_data, context, before, moves)
        residuals = em.compute_residuals(context.observations, after.state.evaluation)
        recomputed = em.compute_expectation(context, residuals, after.mixture).objective
        changes.extend(recomputed + after.state.evaluation.log_prior - before.objective)
        return after, gain

    monkeypatch.setattr(em, "step_em", record_step)
    for kind in SITES:
        x, y, counts = draw_table(kind, np.random.default_rng(0))
        fit_pilot(read_model(model, (kind, x, y, counts * 1.0, 1.0)))
    scenarios = (draw_scenario("tuning", index, "normal") for index in range(60))
    for case in (one.case for one in scenarios if one.labels["n"] == 100):
        fit_pilot(read_model(case.model, case.data))
    assert len(changes) > 500 and min(changes) > -1e-6 and np.mean(np.array(changes) > 0) > 0.5
