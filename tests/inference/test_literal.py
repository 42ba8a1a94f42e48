"""The paper's posterior, against quadrature."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from scipy import special, stats

import rhobayes_numpyro as rb
from tests.support.agreement import assert_converged, assert_mean, assert_moments
from tests.support.fitting import NO_BACKGROUND, fit_model, get_flagged_rows
from tests.support.models import known_scale_model, shifted_gamma_model, uniform_model
from tests.support.reference import (
    compute_moments,
    compute_suprema,
    make_midpoint_quantiles,
    search_supremum,
)
from tests.support.scenarios import location_model, make_linear_case, mixture_model

Z = stats.norm.ppf(make_midpoint_quantiles(95))


REFERENCE = [
    (known_scale_model, np.r_[Z, [8] * 5], {"mu": (0.386, 0.099)}),
    (known_scale_model, np.r_[Z, [100] * 5], {"mu": (0.712, 0.143)}),
    (location_model, np.r_[Z, [50] * 5], {"mu": (0.048, 0.195), "sigma": (1.854, 0.326)}),
    (uniform_model, np.r_[make_midpoint_quantiles(99), 101], {"t": (1.0044, 0.0104)}),
]


@pytest.mark.parametrize("sampler", ["auto", "slice"])
@pytest.mark.parametrize(("model", "y", "expected"), REFERENCE)
def test_reference_rows(model, y, expected, sampler):
    # NUTS mixes slowly on the model with a scale.
    count = 5000 if model is location_model and sampler == "auto" else 2000
    result = fit_model(model, (y,), rho=NO_BACKGROUND, sampler=sampler, num_samples=count)
    for name, (mean, sd) in expected.items():
        assert_moments(result.posterior[name], mean, sd)
    assert result.attrs["sup_gap"] < 0.05 and get_flagged_rows(result) == set(np.flatnonzero(y > 5))
    assert_converged(result)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("model", "y", "expected"), REFERENCE[:2])
def test_reference_rows_with_a_fine_grid(model, y, expected, soft):
    grid = rb.Grid({"mu": np.linspace(-0.5, 1.5, 401)})
    rho = rb.Rho(background=None, competitor=rb.SoftMax(grid) if soft else grid)
    result = fit_model(model, (y,), rho=rho, num_samples=1500)
    assert_moments(result.posterior.mu, *expected["mu"])
    assert_converged(result)


def test_competitors_that_follow_t_reach_the_supremum():
    rng = np.random.default_rng(0)
    case = make_linear_case(rng, n=1500, p=1, share=0.05, shift=20)
    result = fit_model(case.model, case.data, rho=NO_BACKGROUND, num_samples=300)
    assert result.attrs["competitor"] == "followers"
    A, draws = np.c_[np.ones(1500), case.data["X"]], result.posterior.isel(chain=0)
    for i in (0, 100, 200):
        point = np.r_[draws.a[i], draws.b[i], np.log(draws.sigma[i])]
        expected = search_supremum(A, case.data["y"], point, rng)
        assert float(result.sample_stats.psi[0, i]) == pytest.approx(expected, abs=0.02)


def test_a_poor_grid_is_honoured_and_its_gap_reported():
    with pytest.warns(rb.RhoWarning, match="harder search"):
        result = fit_model(
            location_model,
            (REFERENCE[2][1],),
            rho=rb.Rho(background=None, competitor=rb.Grid({"mu": [0], "sigma": [1]})),
        )
    assert result.attrs["sup_gap"] > 10 and result.posterior.sigma.mean() < 1.2


PRIORS = {
    "uniform": None,
    "peaked": lambda t: -0.5 * jnp.log(jnp.abs(t)),
    "hollow": lambda t: -0.5 * jnp.abs(t) ** -0.25,
}


@functools.cache
def tabulate_shifted_gamma(shape):
    """The data, a grid of shifts, and the log-likelihood times the grid's spacing at each."""
    y, u = (
        stats.gamma.ppf(make_midpoint_quantiles(100), shape),
        make_midpoint_quantiles(6000) * 2 - 1,
    )
    grid = (
        (40 * y[1] if shape < 1 else 0.3) * np.sign(u) * u**2
    )  # dense at 0, where a prior has a pole
    rows = stats.gamma.logpdf(y - grid[:, None], shape)
    competitors = np.r_[rows[::6], stats.gamma.logpdf(y - y[:, None], shape)]
    return y, grid, np.log(np.abs(u)) - 4 * compute_suprema(rows, competitors)


@pytest.mark.parametrize(
    ("shape", "prior"),
    [(0.5, "uniform"), (0.5, "peaked"), (0.5, "hollow"), (1.0, "uniform"), (1.5, "uniform")],
)
def test_shifted_gamma(shape, prior, x64):
    y, grid, log_weights = tabulate_shifted_gamma(shape)
    draw_count = 30_000 if prior == "peaked" else 4000  # its pole gives the posterior long tails
    log_prior = np.asarray(PRIORS[prior](grid)) if PRIORS[prior] else 0
    result = fit_model(
        shifted_gamma_model, (y, shape, PRIORS[prior]), rho=NO_BACKGROUND, num_samples=draw_count
    )
    assert result.attrs["sampler"] == "slice"
    assert_moments(result.posterior.theta, *compute_moments(grid, log_prior + log_weights))


@pytest.mark.parametrize("validation", [True, False])
@pytest.mark.parametrize("rho", [True, NO_BACKGROUND])
def test_pareto_with_unknown_scale(rho, validation):
    def model(y):
        sample(
            "y",
            dist.Pareto(
                sample("scale", dist.LogNormal(0, 2)), sample("alpha", dist.LogNormal(0, 1))
            ),
            obs=y,
        )

    with numpyro.validation_enabled(validation):
        result = fit_model(
            model,
            (np.r_[stats.pareto.ppf(make_midpoint_quantiles(100), 3, scale=2), 0.1, 0.2],),
            rho=rho,
        )
    assert result.attrs["sampler"] == "slice" and result.attrs["sup_gap"] < 0.05
    assert_mean(result.posterior.scale, 2, 0.02)
    assert_mean(result.posterior.alpha, 3, 0.15)
    assert get_flagged_rows(result) == {100, 101}


@pytest.mark.parametrize("rho", [True, NO_BACKGROUND])
def test_regression_with_uniform_noise(rho):
    def model(x, y):
        mean = sample("a", dist.Normal(0, 5)) + sample("b", dist.Normal(0, 5)) * x
        sample("y", dist.Uniform(mean - 1, mean + 1), obs=y)

    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 800)
    result = fit_model(
        model, (x, 1 + 2 * x + rng.uniform(-1, 1, 800) + 20 * (np.arange(800) < 40)), rho=rho
    )
    assert_mean(result.posterior.a, 1, 0.01)
    assert_mean(result.posterior.b, 2, 0.02)
    assert result.posterior.a.std() < 0.005  # least squares would give 0.02


def test_histogram_and_piecewise_exponential_family():
    def model(y, sloped):
        mass = sample("mass", dist.Dirichlet(jnp.ones(3)))
        piece = jnp.clip(y.astype(int), 0, 2)
        l = jnp.log(mass[piece])
        if sloped:
            rate = sample("rate", dist.LogNormal(0, 1).expand([3]))[piece]
            l += jnp.log(rate / -jnp.expm1(-rate)) - rate * (y - piece)
        with rb.robust():
            factor("y", jnp.where(y < 3, l, -jnp.inf))

    counts = np.array([150, 90, 60])
    y = np.concatenate(
        [
            k + stats.truncexpon.ppf(make_midpoint_quantiles(c), 2, scale=0.5)
            for k, c in enumerate(counts)
        ]
        + [[40.0] * 10]
    )
    for sloped in (False, True):
        result = fit_model(model, (y, sloped), rho=NO_BACKGROUND)
        assert_moments(
            result.posterior.mass[..., 0], stats.beta(151, 152).mean(), stats.beta(151, 152).std()
        )
    assert_mean(result.posterior.rate, 2, 0.25)


def test_likelihood_spikes_do_not_attract_the_posterior():
    def model(y):
        wide, narrow = (
            dist.Normal(0, 1),
            dist.Normal(sample("mu", dist.Normal(3, 3)), sample("sigma", dist.LogNormal(0, 3))),
        )
        sample("y", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), [wide, narrow]), obs=y)

    # Four ties make a tall spike.
    result = fit_model(model, (np.r_[Z, 4 + Z / 2, [0.5] * 4],), rho=NO_BACKGROUND)
    assert_mean(result.posterior.mu, 4, 0.05)
    assert result.posterior.sigma.min() > 0.3


@pytest.mark.parametrize("rho", [True, NO_BACKGROUND])
def test_a_jump_in_the_mean_selects_the_slice_sampler(rho):
    def model(y):
        at = sample("at", dist.Uniform(0, 95))
        sample(
            "y",
            dist.Normal(jnp.where(jnp.arange(95) < at, 0, sample("jump", dist.Normal(0, 5)))),
            obs=y,
        )

    result = fit_model(
        model, (np.random.default_rng(0).permutation(Z) + 4 * (np.arange(95) >= 60),), rho=rho
    )
    assert result.attrs["sampler"] == "slice" and abs(result.posterior["at"].median() - 59.5) < 1


def test_an_undeclared_edge_selects_the_slice_sampler():
    def model(y):
        t = sample("t", dist.Pareto(0.5, 1))
        with rb.robust():
            factor("y", jnp.where(y <= t, -jnp.log(t), -jnp.inf))

    result = fit_model(model, (REFERENCE[3][1],), rho=NO_BACKGROUND, num_samples=5000)
    assert result.attrs["sampler"] == "slice"
    assert_moments(result.posterior.t, 1.0044, 0.0104)


def test_nuts_refuses_a_moving_support():
    with pytest.raises(rb.ModelError, match="sampler='slice'"):
        fit_model(uniform_model, (make_midpoint_quantiles(20),), sampler="nuts")


def test_finite_model_is_exact():
    means, prior, y = np.linspace(-0.5, 1, 16), special.softmax(np.arange(16) / 8), REFERENCE[0][1]

    def model(y):
        sample("y", dist.Normal(jnp.asarray(means)[sample("k", dist.Categorical(prior))]), obs=y)

    rows = stats.norm.logpdf(y - means[:, None])
    expected = special.softmax(np.log(prior) - 4 * compute_suprema(rows))
    np.testing.assert_allclose(
        rb.exact(model, (y,), NO_BACKGROUND).probability, expected, atol=1e-4
    )
    np.testing.assert_allclose(
        rb.exact(model, (y,), False).probability,
        special.softmax(np.log(prior) + rows.sum(1)),
        atol=1e-4,
    )
    assert means @ rb.exact(model, (y,)).probability == pytest.approx(0.01, abs=0.02)
    assert_moments(
        fit_model(model, (y,), rho=NO_BACKGROUND).posterior.k,
        *compute_moments(np.arange(16), np.log(expected)),
    )
    assert rb.estimate(model, (y,), NO_BACKGROUND)["k"] == compute_suprema(rows).argmin()


def test_far_mass_matches_quadrature_and_warns():
    def model(y):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 1e5))), obs=y)

    y, grid = np.array([-0.5, 0.0, 0.5]), np.linspace(-8, 8, 801)
    near = (
        np.exp(-4 * compute_suprema(stats.norm.logpdf(y - grid[:, None]))).sum()
        * 0.02
        * stats.norm.pdf(0, scale=1e5)
    )
    with pytest.warns(rb.RhoWarning) as caught:
        result = fit_model(model, (y,), rho=NO_BACKGROUND)
    assert any("flat region" in str(w.message) for w in caught)
    assert result.attrs["far_mass"] == pytest.approx(np.exp(-12) / (np.exp(-12) + near), abs=0.08)


@pytest.mark.parametrize("rho", [True, NO_BACKGROUND])
def test_mirror_modes_are_reported(rho):
    with pytest.warns(rb.RhoWarning, match="separate modes"):
        result = fit_model(mixture_model, (np.r_[Z - 3, Z + 3],), rho=rho)
    assert_mean(result.posterior.centres, [-3, 3], 0.05)
