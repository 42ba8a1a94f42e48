"""Regression scenarios drawn at random: family, size, design, effect size and contamination.

A scenario is a function of its stream and index alone. Constants and tests use the tuning stream;
reported figures use the evaluation stream.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy import special, stats

from tests.support import scenarios

STREAMS = {"tuning": 101, "evaluation": 4409}
ROW_COUNTS = (20, 50, 100, 300, 2000)
SHARES = (0.03, 0.05, 0.1, 0.2, 0.3)
DESIGNS = ("normal", "skewed", "binary", "correlated")
SHIFTS = {"shift 4": 4, "shift 6": 6, "shift 4 in a region": 4, "shift 6 in a region": 6}
COVARIATE_KINDS = ("sentinel in x", "unit error in x", "leverage cluster")
KINDS = ("none", *SHIFTS, "wide noise", "sentinel in y", *COVARIATE_KINDS)


def sample_sigma():
    return sample("sigma", dist.HalfNormal(10))


def lognormal_model(X, y):
    sample("y", dist.LogNormal(scenarios.sample_predictor(X), sample_sigma()), obs=y)


def weibull_model(X, censored, y):
    time = dist.Weibull(
        jnp.exp(scenarios.sample_predictor(X)), sample("shape", dist.LogNormal(0.5, 1))
    )
    sample("y", dist.RightCensoredDistribution(time, censored), obs=y)


def tobit_model(X, censored, y):
    noise = dist.Normal(scenarios.sample_predictor(X), sample_sigma())
    sample("y", dist.LeftCensoredDistribution(noise, censored), obs=y)


def beta_model(X, y):
    mean, precision = (
        jax.nn.sigmoid(scenarios.sample_predictor(X)),
        sample("precision", dist.LogNormal(3, 1.5)),
    )
    sample("y", dist.BetaProportion(mean, precision), obs=y)


def negative_binomial_model(X, y):
    mean, shape = jnp.exp(scenarios.sample_predictor(X)), sample("shape", dist.LogNormal(1.5, 1))
    sample("y", dist.NegativeBinomial2(mean, shape), obs=y)


def binomial_model(X, y):
    sample("y", dist.Binomial(100, logits=scenarios.sample_predictor(X)), obs=y)


def hurdle_model(X, y):
    gate = sample("gate", dist.Beta(1, 1))
    sample("y", dist.HurdleLogNormal(gate, scenarios.sample_predictor(X), sample_sigma()), obs=y)


def multivariate_model(X, y):
    mean = scenarios.sample_predictor(X)[:, None] * jnp.array([1.0, -1.0])
    sigma, r = sample_sigma(), sample("r", dist.Uniform(-1, 1))
    root = sigma * jnp.array([[1, 0], [r, jnp.sqrt(1 - r**2)]])
    sample("y", dist.MultivariateNormal(mean, scale_tril=root), obs=y)


def growth_model(X, y):
    # Under a vague prior on a, the posterior lies where the curve is saturated, and even the
    # oracle's intervals miss the truth.
    a, b = sample("a", dist.Normal(0, 1)), sample("b", dist.Normal(0, 2).expand([X.shape[1]]))
    mean = sample("top", dist.LogNormal(2.3, 0.3)) * jax.nn.sigmoid(a + X @ b)
    sample("y", dist.Normal(mean, sample_sigma()), obs=y)


class Family(NamedTuple):
    """`noise(truth)` is one observation's sd on the scale of the linear predictor.

    `distribution(eta, truth)` is the SciPy distribution of the response, before any censoring.
    `ranges` bound the uniform draws of the true intercept and of the other scalar parameters.
    """

    model: Callable
    ranges: dict
    noise: Callable
    distribution: Callable


def _get_sigma(truth):
    return truth["sigma"]


def _make_normal(eta, truth):
    return stats.norm(eta, truth["sigma"])


def _make_lognormal(eta, truth):
    return stats.lognorm(truth["sigma"], scale=np.exp(eta))


NORMAL = {"a": (-2, 2), "sigma": (0.3, 3)}
LOGNORMAL = {"a": (-1, 2), "sigma": (0.2, 0.8)}
FAMILIES = {
    "normal": Family(scenarios.linear_model, NORMAL, _get_sigma, _make_normal),
    "lognormal": Family(lognormal_model, LOGNORMAL, _get_sigma, _make_lognormal),
    "gamma": Family(
        scenarios.gamma_model,
        {"a": (-1, 2), "shape": (1.5, 12)},
        lambda t: t["shape"] ** -0.5,
        lambda eta, t: stats.gamma(t["shape"], scale=np.exp(eta) / t["shape"]),
    ),
    "beta": Family(
        beta_model,
        {"a": (-0.7, 0.7), "precision": (25, 80)},
        lambda t: 2 / np.sqrt(t["precision"]),
        lambda eta, t: stats.beta(
            special.expit(eta) * t["precision"], special.expit(-eta) * t["precision"]
        ),
    ),
    "poisson": Family(
        scenarios.poisson_model,
        {"a": (1.2, 3.5)},
        lambda t: np.exp(-t["a"] / 2),
        lambda eta, t: stats.poisson(np.exp(eta)),
    ),
    "negative binomial": Family(
        negative_binomial_model,
        {"a": (2, 3.5), "shape": (2, 10)},
        lambda t: np.sqrt(np.exp(-t["a"]) + 1 / t["shape"]),
        lambda eta, t: stats.nbinom(t["shape"], t["shape"] / (t["shape"] + np.exp(eta))),
    ),
    "binomial": Family(
        binomial_model,
        {"a": (-1.5, 0)},
        lambda t: 0.22,
        lambda eta, t: stats.binom(100, special.expit(eta)),
    ),
    "logistic": Family(
        scenarios.logistic_model,
        {"a": (-1, 1)},
        lambda t: 1.5,
        lambda eta, t: stats.bernoulli(special.expit(eta)),
    ),
    "censored weibull": Family(
        weibull_model,
        {"a": (-1, 2), "shape": (1.2, 4)},
        lambda t: 1 / t["shape"],
        lambda eta, t: stats.weibull_min(t["shape"], scale=np.exp(eta)),
    ),
    "censored normal": Family(tobit_model, NORMAL, _get_sigma, _make_normal),
    "hurdle": Family(hurdle_model, LOGNORMAL | {"gate": (0.1, 0.4)}, _get_sigma, _make_lognormal),
    "multivariate": Family(
        multivariate_model, NORMAL | {"r": (-0.6, 0.6)}, _get_sigma, _make_normal
    ),
    "nonlinear": Family(
        growth_model,
        {"a": (-0.5, 0.5), "sigma": (0.5, 1.5), "top": (8, 12)},
        lambda t: t["sigma"] / 2,
        lambda eta, t: stats.norm(t["top"] * special.expit(eta), t["sigma"]),
    ),
}


class Scenario(NamedTuple):
    """`clean` is `case.data` without the contamination; the oracle masks the bad rows of it."""

    labels: dict
    case: scenarios.Case
    clean: dict


def draw_design(rng, design, row_count, column_count):
    X = scenarios.draw_covariates(rng, row_count, column_count, 0.8 * (design == "correlated"))
    if design == "skewed":
        return (np.exp(0.7 * X) - 1.28) / 1.02
    if design == "binary":
        X[:, -1] = rng.permutation(row_count) < 0.3 * row_count
    return X


def invert_residual(distribution, z):
    """The values whose quantile residuals are `z`."""
    tail = stats.norm.sf(np.abs(z))
    if not hasattr(distribution.dist, "pmf"):
        return np.where(z > 0, distribution.isf(tail), distribution.ppf(tail))
    low, high = np.full(len(z), -1), np.full(len(z), 2**30)
    for _ in range(31):
        middle = (low + high + 1) // 2
        is_above = np.where(
            z > 0, distribution.sf(middle) <= tail, distribution.cdf(middle) >= tail
        )
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return high


def draw_outlier_mask(rng, kind, share, x):
    """In a region, the bad rows are all or half of those with the largest x."""
    count = 0 if kind == "none" else max(round(share * len(x)), 1)
    pool = np.argsort(-x)[: count * rng.integers(1, 3)] if "region" in kind else len(x)
    return np.isin(np.arange(len(x)), rng.choice(pool, count, replace=False))


def contaminate_covariates(rng, kind, X, is_outlier):
    X = X.copy()
    if kind == "sentinel in x":
        X[is_outlier, 0] = rng.choice([-999, -99, 999])
    elif kind == "unit error in x":
        X[is_outlier, 0] *= 10
    elif kind == "leverage cluster":
        X[is_outlier, 0] = rng.choice([-1, 1]) * rng.uniform(6, 12) + 0.3 * rng.normal(
            size=is_outlier.sum()
        )
    return X


def record_response(rng, family, truth, eta, y, is_outlier):
    """The model's arguments besides X. A bad response is recorded as it is, never censored."""
    if family == "censored weibull":
        limit = np.exp(truth["a"]) * rng.uniform(0.5, 3, len(y))
        censored = (y > limit) & ~is_outlier
    elif family == "censored normal":
        limit = np.quantile(eta, 0.3) - 0.5 * truth["sigma"]
        censored = (y < limit) & ~is_outlier
    elif family == "hurdle":
        return {"y": y * (is_outlier | (rng.random(len(y)) > truth["gate"]))}
    elif family == "multivariate":
        own = truth["sigma"] * np.sqrt(1 - truth["r"] ** 2) * rng.normal(size=len(y))
        return {"y": np.c_[y, truth["r"] * (y - eta) * ~is_outlier + own - eta]}
    else:
        return {"y": y}
    return {"censored": censored, "y": np.where(censored, limit, y)}


def draw_scenario(stream, index, family=None, shift_scale="residual"):
    rng = np.random.default_rng([STREAMS[stream], index])
    drawn = list(FAMILIES)[rng.integers(len(FAMILIES))]
    family = family or drawn
    kinds = ("none", "sentinel in y", *COVARIATE_KINDS) if family == "logistic" else KINDS
    kind, design, effect = (str(rng.choice(v)) for v in (kinds, DESIGNS, ("weak", "strong")))
    size_index, share = rng.integers(len(ROW_COUNTS)), rng.choice(SHARES) * (kind != "none")
    n = ROW_COUNTS[size_index]
    scenario = make_scenario(rng, family, kind, design, effect, n, share, shift_scale)
    return scenario._replace(labels={"index": index} | scenario.labels)


def make_scenario(rng, family, kind, design, effect, n, share, shift_scale="residual"):
    """A shift adds to the quantile residual or, on the "response" scale, that many sds to y."""
    model, ranges, noise, make_distribution = FAMILIES[family]
    # One column count for each family and size limits the number of compiled programs.
    size_index = ROW_COUNTS.index(n)
    column_count = 2 + (size_index > 0) * ((size_index + list(FAMILIES).index(family)) % 3)
    X = draw_design(rng, design, n, column_count)
    truth = {name: rng.uniform(*bounds) for name, bounds in ranges.items()}
    size = (
        3 / np.sqrt(n) if effect == "weak" else rng.uniform(1, 2, column_count) / column_count**0.5
    )
    truth["b"] = noise(truth) * size * rng.choice([-1, 1], column_count)
    eta = truth["a"] + X @ truth["b"]
    distribution, z = make_distribution(eta, truth), rng.normal(size=n)
    is_outlier = draw_outlier_mask(rng, kind, share, X[:, 0])

    good_y = invert_residual(distribution, z)
    is_count = good_y.dtype.kind == "i"
    sign = 1 if is_count else rng.choice([-1, 1])
    if kind in SHIFTS and shift_scale == "response":
        y = good_y + np.round(is_outlier * SHIFTS[kind] * distribution.std(), 0 if is_count else 12)
    elif kind == "sentinel in y":
        y = np.where(is_outlier, rng.choice([-999, 9999]), good_y)
    else:
        scale = 5 if kind == "wide noise" else 1
        y = invert_residual(
            distribution, np.where(is_outlier, scale * z + sign * SHIFTS.get(kind, 0), z)
        )
    seed, bad_y = rng.integers(2**32), is_outlier & (kind not in COVARIATE_KINDS)
    data, clean = (
        record_response(np.random.default_rng(seed), family, truth, eta, values, marked)
        for values, marked in ((y.astype(good_y.dtype), bad_y), (good_y, is_outlier & False))
    )
    labels = dict(family=family, n=n, design=design, effect=effect, kind=kind, share=float(share))
    case = scenarios.Case(
        model, {"X": contaminate_covariates(rng, kind, X, is_outlier)} | data, truth, is_outlier
    )
    return Scenario(labels, case, {"X": X} | clean)
