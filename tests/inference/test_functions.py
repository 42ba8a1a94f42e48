import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import rhobayes_numpyro as rb
from tests.support.agreement import assert_moments
from tests.support.fitting import NO_BACKGROUND, SEED
from tests.support.models import (
    CONTAMINATED_Y,
    doubled_model,
    known_scale_model,
    shifted_gamma_model,
    uniform_model,
)
from tests.support.reference import compute_suprema, make_midpoint_quantiles


def test_statistic_with_zero_and_infinite_densities():
    y, candidates, points = (
        np.array([0.0, 0.25, 0.5, 0.75, 2.0]),
        np.array([-0.5, 0.25, 0.625]),
        np.array([-0.25, 0, 0.25, 0.5, 0.875]),
    )
    statistic = rb.statistic(
        shifted_gamma_model,
        (y,),
        rb.Rho(background=None, competitor=rb.Grid({"theta": candidates})),
    )
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(statistic)))({"theta": points})
    rows = [stats.gamma.logpdf(y - t[:, None], 0.5) for t in (points, candidates)]
    np.testing.assert_allclose(values, compute_suprema(*rows), atol=1e-5)
    assert np.isfinite(slopes["theta"]).all()


def test_automatic_statistic_is_the_supremum_far_from_the_posterior_too():
    points = np.array([-3.0, 0.0, 0.4, 1.0, 5.0])
    rows = [
        stats.norm.logpdf(CONTAMINATED_Y - t[:, None]) for t in (points, np.linspace(-5, 10, 6001))
    ]
    statistic = rb.statistic(known_scale_model, (CONTAMINATED_Y,), NO_BACKGROUND)
    np.testing.assert_allclose(
        [statistic({"mu": mu}) for mu in points], compute_suprema(*rows), atol=0.01
    )


def test_softmax_lies_just_above_the_hard_maximum():
    grid = rb.Grid({"mu": np.linspace(-1, 1, 50)})
    hard, soft = (
        rb.statistic(doubled_model, (CONTAMINATED_Y,), rb.Rho(competitor=c))({"mu": 0.3})
        for c in (grid, rb.SoftMax(grid, 0.1))
    )
    assert hard < soft < hard + 0.1 * np.log(50)


def test_potential_serves_another_sampler():
    found = rb.potential(doubled_model, (CONTAMINATED_Y,))
    kernel = NUTS(
        potential_fn=found.potential_fn,
        inverse_mass_matrix=found.inverse_mass_matrix,
        dense_mass=True,
    )
    mcmc = MCMC(
        kernel,
        num_warmup=200,
        num_samples=6000,
        postprocess_fn=found.postprocess_fn,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(SEED), init_params=found.init_params)
    assert_moments(mcmc.get_samples()["twice"], 0, 2 * 95.25**-0.5)


@pytest.mark.parametrize("far", [8, 100])
def test_estimate_minimises_the_statistic(far):
    y, grid = np.r_[CONTAMINATED_Y[:95], [far] * 5], np.linspace(-0.2, 1.2, 1401)
    psi = compute_suprema(stats.norm.logpdf(y - grid[:, None]))
    found = rb.estimate(known_scale_model, (y,), NO_BACKGROUND)
    assert found["mu"] == pytest.approx(grid[psi.argmin()], abs=0.01)
    assert found.psi == pytest.approx(psi.min(), abs=0.02)


def test_estimate_of_an_edge():
    assert rb.estimate(uniform_model, (np.r_[make_midpoint_quantiles(99), 101],), NO_BACKGROUND)[
        "t"
    ] == pytest.approx(make_midpoint_quantiles(99)[-1], abs=1e-3)
