"""Where two solutions have evidence, every entry point gives their mixture."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import special, stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.contamination.pilot import fit_pilots
from rhobayes_numpyro.model.reader import read_model
from tests.support.agreement import assert_converged, assert_moments
from tests.support.fitting import SEED, fit_model
from tests.support.reference import make_midpoint_quantiles

pytestmark = pytest.mark.filterwarnings("ignore::rhobayes_numpyro.RhoWarning")

# Either cluster may be the good one; the lower is one row larger.
Y = np.r_[
    stats.norm.ppf(make_midpoint_quantiles(21)), 10 + stats.norm.ppf(make_midpoint_quantiles(20))
]


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(5, 10))), obs=y)


@pytest.fixture(scope="module")
def upper_share():
    pilots = fit_pilots(read_model(model, (Y,)))
    assert sorted(round(pilot.approximation.center[0]) for pilot in pilots) == [0, 10]
    shares = special.softmax([pilot.log_evidence for pilot in pilots])
    assert 0.2 < shares[1] <= 0.5
    return shares @ [pilot.approximation.center[0] > 5 for pilot in pilots]


@pytest.mark.parametrize("function", [rb.sample, rb.variational])
def test_fits_average_the_draws_and_the_outlier_probabilities(function, upper_share):
    result = function(model, (Y,), num_samples=2000, seed=SEED, progress_bar=False)
    mu = result.posterior.mu.values
    assert np.mean(mu > 5) == pytest.approx(upper_share, abs=0.002)
    assert_moments(mu[mu < 5], 0, 21**-0.5, bias=0.02)
    assert result.attrs["num_solutions"] == 2
    assert (
        len(
            set(zip(result.sample_stats.solution.values.flat, mu.flat > np.float32(5), strict=True))
        )
        == 2
    )
    expected = np.where(Y < 5, upper_share, 1 - upper_share)
    np.testing.assert_allclose(result.rho.y_probability, expected, atol=0.02)


def test_the_chains_of_a_mixture_are_healthy():
    assert_converged(fit_model(model, (Y,)))


def test_a_kernel_draws_from_the_mixture(upper_share):
    mcmc = MCMC(rb.RhoNUTS(model), num_warmup=100, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(SEED), Y)
    assert np.mean(mcmc.get_samples()["mu"] > 5) == pytest.approx(
        upper_share, abs=4 * 0.5 / 4000**0.5
    )


def test_the_potential_is_that_of_the_mixture(upper_share):
    grid = np.linspace(-3, 13, 1601)
    energy = jax.vmap(rb.potential(model, (Y,)).potential_fn)({"mu": grid})
    assert special.softmax(-np.asarray(energy, float)) @ (grid > 5) == pytest.approx(
        upper_share, abs=0.02
    )
