from functools import partial

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import rhobayes_numpyro as rb
from tests.support.agreement import ERROR_MULTIPLE
from tests.support.fitting import SEED
from tests.support.models import known_scale_model, make_exponential_family, make_polynomial_model
from tests.support.reference import compute_suprema, make_midpoint_quantiles


def laplace_model(y=None):
    sample(
        "y", dist.Laplace(sample("mu", dist.Normal(0, 2)), sample("b", dist.Uniform(0.3, 2))), obs=y
    )


@pytest.mark.parametrize("background", [None, 0.003])
def test_probabilities_match_quadrature(background):
    y = np.r_[stats.t.ppf(make_midpoint_quantiles(30), 4), 4.0]
    pen = {"normal": 0.3, "laplace": 0.1 if background else 1.0}  # a close race in both cases
    mu, b = np.linspace(-1.2, 1.4, 79), 0.3 + 1.7 * make_midpoint_quantiles(50)
    floor = np.log(background) if background else -np.inf
    rows = [
        stats.norm.logpdf(y - mu[:, None]),
        stats.laplace.logpdf(y, mu[:, None, None], b[:, None]).reshape(-1, 31),
    ]
    rows = [np.logaddexp(r, floor) for r in rows]
    priors = [-(mu**2) / 8, np.repeat(-(mu**2) / 8, 50) - np.log(50)]
    evidence = [
        special.logsumexp(
            prior
            - 4
            * np.max(
                [compute_suprema(own, r) - p for r, p in zip(rows, pen.values(), strict=True)], 0
            )
        )
        - 4 * own_pen
        for own, prior, own_pen in zip(rows, priors, pen.values(), strict=True)
    ]
    found = rb.select(
        {"normal": known_scale_model, "laplace": laplace_model},
        (y,),
        rb.Rho(background=background),
        pen,
        seed=SEED,
        progress_bar=False,
    )
    assert 0.1 < special.softmax(evidence)[0] < 0.9
    np.testing.assert_allclose(found.probabilities, special.softmax(evidence), atol=0.02)
    assert ERROR_MULTIPLE * found.errors.max() < 0.02
    assert 0 < found.errors.max() < 0.01
    mixed = found.predict()
    assert float((mixed.model == "normal").mean()) == pytest.approx(
        found.probabilities["normal"], abs=0.04
    )


def test_the_true_degree_wins_and_the_papers_penalty_picks_the_smallest():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 200)
    data = {"x": x, "y": 1 - x + x**2 + rng.normal(size=200) + 15 * (np.arange(200) < 20)}
    models = {f"degree {k}": make_polynomial_model(k) for k in (1, 2, 3)}
    found = rb.select(models, data, seed=SEED, progress_bar=False)
    assert found.probabilities["degree 2"] > 0.9
    np.testing.assert_array_equal(
        *(found.fits[k].rho.y_log_floor for k in ("degree 1", "degree 3"))
    )
    assert float(found.predict({"x": [0.0]}).y.mean()) == pytest.approx(1, abs=0.3)
    assert (
        rb.select(
            models, data, penalties="paper", num_samples=100, seed=SEED, progress_bar=False
        ).probabilities["degree 1"]
        == 1
    )


def test_nested_exponential_families():
    y = stats.truncnorm.ppf(make_midpoint_quantiles(300), -2.5, 2.5, 0.5, 0.2)
    models = {str(m): make_exponential_family(m) for m in (1, 2, 3)}
    assert (
        rb.select(
            models, (y,), rb.Rho(background=None), num_samples=250, seed=SEED, progress_bar=False
        ).probabilities.idxmax()
        == "2"
    )


def test_models_of_different_data_are_refused():
    with pytest.raises(rb.ModelError, match="same values"):
        rb.select(
            {"a": known_scale_model, "b": lambda y: known_scale_model(2 * y)},
            (make_midpoint_quantiles(20),),
        )


def test_groups_are_not_priced_out_and_two_forms_of_one_model_tie():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(40), 5)
    y = rng.normal(0, 0.8, 40)[group] + rng.normal(size=200)

    def grouped(y, centered):
        tau = sample("tau", dist.HalfNormal(1))
        u = sample("u", dist.Normal(0, tau if centered else 1).expand([40]))
        sample("y", dist.Normal((u if centered else tau * u)[group]), obs=y)

    def pooled(y):
        sample("y", dist.Normal(0, sample("sigma", dist.HalfNormal(2))), obs=y)

    models = {k: partial(grouped, centered=k == "centred") for k in ("centred", "scaled")}
    found = rb.select(models | {"pooled": pooled}, (y,), seed=SEED, progress_bar=False)
    np.testing.assert_allclose(found.probabilities, [0.5, 0.5, 0], atol=0.06)


def test_predictions_of_a_constant_model_fill_every_row():
    def constant(x, y=None):
        sample("value", dist.Normal(sample("a", dist.Normal(0, 2))), obs=y)

    def line(x, y=None):
        sample("y", dist.Normal(sample("b", dist.Normal(0, 2)) * x), obs=y)

    data = {"x": np.resize([-1.0, 1.0], 40), "y": stats.norm.ppf(make_midpoint_quantiles(40))}
    found = rb.select({("m", 1): line, ("m", 0): constant}, data, seed=SEED, progress_bar=False)
    mixed = found.predict({"x": [0.0, 1.0]})
    assert set(mixed.model.values.ravel()) == {("m", 0), ("m", 1)}
    np.testing.assert_allclose(np.cov(mixed.y.values.reshape(-1, 2).T), np.eye(2), atol=0.12)
