"""Regressions of 500 rows, for each kind of diagnosis."""

import numpy as np

from tests.support import scenarios

ROW_COUNT = 500


def make_linear(rng, make_noise):
    X = scenarios.draw_covariates(rng, ROW_COUNT, 3)
    return scenarios.linear_model, {"X": X, "y": 1 + X @ [1, -0.5, 2] + make_noise(rng, X)}


def draw_normal(rng, X):
    return rng.normal(size=len(X))


def draw_isolated(rng, X):
    noise, count = draw_normal(rng, X), rng.integers(2, 16)
    noise[rng.choice(len(X), count, replace=False)] = rng.choice([-1, 1], count) * np.exp(
        rng.uniform(np.log(7), np.log(100), count)
    )
    return noise


def draw_cluster(rng, X):
    is_member = rng.random(len(X)) < rng.uniform(0.03, 0.2)
    return draw_normal(rng, X) + is_member * rng.choice([-1, 1]) * rng.uniform(5, 15)


def draw_student_noise(rng, X):
    return rng.standard_t(rng.uniform(2, 3), len(X))


def draw_skewed(rng, X):
    return rng.choice([-1, 1]) * rng.lognormal(0, rng.uniform(0.6, 1), len(X))


def draw_heteroscedastic_noise(rng, X):
    return draw_normal(rng, X) * np.exp(rng.uniform(0.6, 1) * X[:, 0])


def draw_noise_burst(rng, X):
    start = rng.integers(len(X) - 50)
    return draw_normal(rng, X) * np.where(
        np.isin(np.arange(len(X)), range(start, start + 50)), 6, 1
    )


def make_lognormal(rng):
    X = scenarios.draw_covariates(rng, ROW_COUNT, 2)
    return scenarios.gamma_model, {
        "X": X,
        "y": np.exp(X @ [0.5, -0.3] + rng.normal(0, 1.5, ROW_COUNT)),
    }


# Each case: its generator, and the diagnoses that are right.
CASES = {
    "Clean, Normal": (lambda rng: make_linear(rng, draw_normal), {"none"}),
    "Clean, Gamma": (
        lambda rng: scenarios.make_gamma_case(rng, ROW_COUNT, shape=2.0)[:2],
        {"none"},
    ),
    "Clean, Poisson": (lambda rng: scenarios.make_poisson_case(rng, ROW_COUNT)[:2], {"none"}),
    "2 to 15 errors of 7σ to 100σ": (
        lambda rng: make_linear(rng, draw_isolated),
        {"isolated errors"},
    ),
    "3% to 20% at 5σ to 15σ": (lambda rng: make_linear(rng, draw_cluster), {"separate cluster"}),
    "Student-t noise, ν from 2 to 3": (
        lambda rng: make_linear(rng, draw_student_noise),
        {"heavy tails"},
    ),
    "Log-Normal noise": (lambda rng: make_linear(rng, draw_skewed), {"lower tail", "upper tail"}),
    "Log-Normal data under a Gamma": (make_lognormal, {"upper tail"}),
    "A variance that follows a covariate": (
        lambda rng: make_linear(rng, draw_heteroscedastic_noise),
        {"b[0]"},
    ),
    "50 consecutive rows of wide noise": (
        lambda rng: make_linear(rng, draw_noise_burst),
        {"the row order"},
    ),
}


def get_diagnosis(fit):
    """The quantity along which the flags gather, or else their shape."""
    attrs = fit.rho.y_residual.attrs
    return attrs["along"] or attrs["diagnosis"]
