"""Large data are searched on a subsample, then refined on all rows."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import signal

import rhobayes_numpyro as rb
from rhobayes_numpyro.contamination import mode_search
from rhobayes_numpyro.model.reader import read_model
from tests.support import scenarios
from tests.support.fitting import fit_pilot

N = 8_000


def make_skewed_case(rng, spread=1):
    X = rng.lognormal(0, spread, (N, 3))
    return scenarios.Case(
        scenarios.linear_model, {"X": X, "y": X.sum(1) + rng.normal(size=N)}, {}, None
    )


class DensityOnly(dist.Distribution):
    """A Normal that cannot be simulated."""

    support = dist.constraints.real

    def __init__(self, loc, scale):
        self.normal = dist.Normal(loc, scale)
        super().__init__()

    def log_prob(self, value):
        return self.normal.log_prob(value)


def make_density_only_case(rng):
    return scenarios.make_location_case(rng, N, 0.3, 10)._replace(
        model=partial(scenarios.location_model, noise=DensityOnly)
    )


CASES = {
    "a site that cannot be simulated": make_density_only_case,
    "clean": partial(scenarios.make_linear_case, n=N),
    "a cluster near the good data": partial(scenarios.make_linear_case, n=N, share=0.3, shift=6),
    "heavy tails": partial(scenarios.make_linear_case, n=N, df=8),
    "sentinels": partial(scenarios.make_sentinel_case, n=N),
    "sentinels of a few rows": partial(scenarios.make_sentinel_case, n=N, share=2 / N),
    "a category of a few rows": partial(scenarios.make_rare_category_case, n=N),
    "skewed covariates": make_skewed_case,
    "extreme covariates": partial(make_skewed_case, spread=2),
    "a cluster that bends the fit": partial(
        scenarios.make_linear_case, n=N, share=0.05, shift=16, leverage=10
    ),
    "counts": partial(scenarios.make_poisson_case, n=N, share=0.05, leverage=6),
}


@pytest.fixture
def subsample_used(monkeypatch):
    """Fails the test unless a search ran on a subsample."""
    sizes, refine = [], mode_search.refine_fits

    def record_size(likelihood, *arguments):
        sizes.append(len(likelihood.rows))
        return refine(likelihood, *arguments)

    monkeypatch.setattr(mode_search, "refine_fits", record_size)
    yield
    assert sizes and max(sizes) < N / 4


@pytest.mark.parametrize("name", CASES)
def test_a_subsample_leads_to_the_solution_of_the_full_search(name, subsample_used, monkeypatch):
    case = CASES[name](np.random.default_rng(0))
    model_data = read_model(case.model, case.data)
    ours = fit_pilot(model_data).approximation
    monkeypatch.setattr(mode_search, "draw_subsample", lambda *arguments: None)
    full = fit_pilot(model_data).approximation
    assert np.abs((ours.center - full.center) / full.sd).max() < 0.2
    np.testing.assert_allclose(ours.sd, full.sd, rtol=0.1)


def test_rows_keep_their_lags_in_the_subsample(subsample_used):
    def lagged_model(y):
        mean = numpyro.sample("slope", dist.Normal()) * jnp.roll(y, 1)
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(3))), obs=y)

    y = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=N))
    np.testing.assert_allclose(
        fit_pilot(read_model(lagged_model, (y,))).approximation.center, [0.9, 0], atol=0.02
    )


def test_a_missing_covariate_is_refused_by_its_own_row():
    case = scenarios.make_linear_case(np.random.default_rng(0), n=N)
    case.data["X"][N - 7, 1] = np.nan
    with pytest.raises(rb.ModelError, match=f"index {N - 7} .*X"):
        rb.variational(scenarios.linear_model, case.data, progress_bar=False)


def test_sites_of_different_lengths_each_have_their_outliers(subsample_used):
    def model(x, counts, waves, single):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("counts", dist.Poisson(jnp.exp(2 + slope * x)), obs=counts)
        numpyro.sample("waves", dist.Normal(slope).expand([2]).to_event(1), obs=waves)
        numpyro.sample("single", dist.Normal(slope), obs=single)

    x = (rng := np.random.default_rng(0)).normal(size=N)
    counts, waves = rng.poisson(np.exp(2 + x / 2)), 0.5 + rng.normal(size=(30, 2))
    counts[:200] += 100
    waves[0] += 30
    pilot = fit_pilot(read_model(model, (x, counts, waves, 0.3)))
    assert set(np.flatnonzero(pilot.outlier_log_odds > 0)) == {*range(200), N}
    assert abs(pilot.approximation.center[0] - 0.5) < 4 * pilot.approximation.sd[0]
