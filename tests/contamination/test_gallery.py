"""Every kind of model, clean and contaminated. benchmarks/no_harm.py compares with stock NUTS."""

import numpy as np
import pytest

import rhobayes_numpyro as rb
from tests.support.agreement import assert_moments, assert_same_posterior, measure_disagreement
from tests.support.fitting import fit_model, get_draws
from tests.support.gallery import GALLERY, add_outliers


def test_a_level_of_coarsely_rounded_data_is_no_cluster():
    for seed in range(4):
        model, data, _ = GALLERY["rounded"](np.random.default_rng(seed))
        mu = fit_model(model, data).posterior.mu
        assert_moments(mu, data["y"].mean(), data["y"].std() / 200**0.5, bias=0.03)


@pytest.mark.parametrize("name", GALLERY)
def test_clean_data_give_bayes_and_gross_values_are_set_aside(name):
    model, data, outlier = GALLERY[name](np.random.default_rng(1))
    draw_count = 500 if name == "horseshoe" else 2000  # its trees are hundreds of steps long
    clean = fit_model(model, data, num_samples=draw_count)
    bayes = fit_model(model, data, rho=False, num_samples=draw_count)
    # A second solution, with a few outliers, moves the means a little even on clean data.
    mean_bias = 0.1 if clean.attrs["num_solutions"] == 1 else 0.18
    assert_same_posterior(get_draws(clean), get_draws(bayes), mean_bias, 0.08)
    if draw_count == 2000:  # then slow mixing excuses no more than this
        shift, sd_ratio = measure_disagreement(get_draws(clean), get_draws(bayes))
        assert shift < 0.25 and abs(sd_ratio - 1) < 0.2
    assert (rb.outliers(clean).probability > 0.5).mean() < 0.01
    if outlier is not None:
        contaminated, rows = add_outliers(data, outlier)
        table = rb.outliers(fit_model(model, contaminated, num_samples=250))
        found = set(table["index"][(table.probability > 0.5) & (table.site == "y")])
        # The covariate of these rows is the outlier.
        lagged_rows = set(rows + 1) if name == "autoregression" else set()
        assert found >= set(rows) and len(found - set(rows) - lagged_rows) <= 0.01 * len(table)
