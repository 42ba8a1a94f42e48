"""Models, and simulated data with known outliers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special


def sample_student_noise(loc, scale):
    """The usual Student-t rewrite, with the degrees of freedom learnt."""
    return dist.StudentT(numpyro.sample("nu", dist.Gamma(2, 0.1)), loc, scale)


def sample_predictor(X):
    a = numpyro.sample("a", dist.Normal(0, 10))
    return a + X @ numpyro.sample("b", dist.Normal(0, 10).expand([X.shape[1]]))


def location_model(y=None, noise=dist.Normal):
    mu, sigma = (
        numpyro.sample("mu", dist.Normal(0, 10)),
        numpyro.sample("sigma", dist.HalfNormal(10)),
    )
    numpyro.sample("y", noise(mu, sigma), obs=y)


def linear_model(X, y=None, noise=dist.Normal):
    mean = sample_predictor(X)
    numpyro.sample("y", noise(mean, numpyro.sample("sigma", dist.HalfNormal(10))), obs=y)


def poisson_model(X, y=None):
    numpyro.sample("y", dist.Poisson(jnp.exp(sample_predictor(X))), obs=y)


def logistic_model(X, y=None):
    numpyro.sample("y", dist.Bernoulli(logits=sample_predictor(X)), obs=y)


def gamma_model(X, y=None):
    mean, shape = jnp.exp(sample_predictor(X)), numpyro.sample("shape", dist.LogNormal(1, 1.5))
    numpyro.sample("y", dist.Gamma(shape, shape / mean), obs=y)


def intercepts_model(X, group, groups, y=None, noise=dist.Normal, centered=False):
    tau, sigma = (
        numpyro.sample("tau", dist.HalfNormal(2)),
        numpyro.sample("sigma", dist.HalfNormal(5)),
    )
    mean = sample_predictor(X)
    with numpyro.plate("groups", groups):
        u = (
            numpyro.sample("u", dist.Normal(0, tau))
            if centered
            else tau * numpyro.sample("z", dist.Normal())
        )
    numpyro.sample("y", noise(mean + u[group], sigma), obs=y)


def mixture_model(y=None):
    means = numpyro.sample("means", dist.Normal(0, 10).expand([2]))
    sigma, p = (
        numpyro.sample("sigma", dist.HalfNormal(5)),
        numpyro.sample("p", dist.Dirichlet(jnp.ones(2) * 2)),
    )
    numpyro.deterministic("centres", jnp.sort(means))
    numpyro.sample(
        "y", dist.MixtureSameFamily(dist.Categorical(p), dist.Normal(means, sigma)), obs=y
    )


class Case(NamedTuple):
    """`truth` holds the true values of the scored sites, and `is_outlier` marks the outliers."""

    model: Callable
    data: dict
    truth: dict
    is_outlier: np.ndarray

    def drop_outliers(self):
        return {
            k: v[~self.is_outlier] if isinstance(v, np.ndarray) else v for k, v in self.data.items()
        }

    def make_student_model(self):
        return (
            partial(self.model, noise=sample_student_noise)
            if self.model in (location_model, linear_model, intercepts_model)
            else None
        )


def mark_first_rows(n, share):
    return np.arange(n) < round(share * n)


def draw_covariates(rng, n, p, correlation=0.0):
    return np.sqrt(1 - correlation) * rng.normal(size=(n, p)) + np.sqrt(correlation) * rng.normal(
        size=(n, 1)
    )


def make_location_case(rng, n=150, share=0.0, shift=0.0):
    is_outlier = mark_first_rows(n, share)
    return Case(
        location_model,
        {"y": 1 + rng.normal(size=n) + shift * is_outlier},
        {"mu": 1, "sigma": 1},
        is_outlier,
    )


def make_linear_case(rng, n=200, p=3, share=0.0, shift=0.0, leverage=0.0, df=None, correlation=0.0):
    X, b, is_outlier = (
        draw_covariates(rng, n, p, correlation),
        np.resize([1.0, -0.5, 2.0], p),
        mark_first_rows(n, share),
    )
    y = 1 + X @ b + (rng.standard_t(df, n) if df else rng.normal(size=n)) + shift * is_outlier
    X[is_outlier, 0] += leverage
    return Case(
        linear_model, {"X": X, "y": y}, {"a": 1, "b": b} | ({} if df else {"sigma": 1}), is_outlier
    )


def make_sentinel_case(rng, n=200, p=3, share=0.05):
    """A covariate is missing in some rows, and coded as −999."""
    case = make_linear_case(rng, n, p, share, correlation=0.5)
    case.data["X"][case.is_outlier, 0] = -999
    return case


def make_cluster_case(rng, n=100, p=3, share=0.12, good=0.0):
    """A far cluster of covariates, in which the `good` share of all rows follows the model."""
    X, b, is_outlier = (
        draw_covariates(rng, n, p),
        np.resize([1.0, -0.5, 2.0], p),
        mark_first_rows(n, share),
    )
    direction = rng.normal(size=p)
    X[mark_first_rows(n, share + good)] += 25 * direction / np.linalg.norm(direction)
    y = 1 + X @ b + rng.normal(size=n) + 25 * is_outlier
    return Case(linear_model, {"X": X, "y": y}, {"a": 1, "b": b, "sigma": 1}, is_outlier)


def make_rare_category_case(rng, n=1000, rows=4):
    """Sentinels in one covariate, and a few good rows with a large effect of their own."""
    case = make_sentinel_case(rng, n, 2)
    member = np.arange(n) >= n - rows
    data = {"X": np.c_[case.data["X"], member], "y": case.data["y"] + 15 * member}
    return case._replace(data=data, truth=case.truth | {"b": np.r_[case.truth["b"], 15]})


def make_poisson_case(rng, n=300, p=2, share=0.0, shift=0.0, leverage=0.0, correlation=0.0):
    X, b, is_outlier = (
        draw_covariates(rng, n, p, correlation),
        np.resize([0.7, -0.4], p) / np.sqrt(p),
        mark_first_rows(n, share),
    )
    rate = np.exp(1.5 + X @ b)
    y = rng.poisson(rate) + is_outlier * np.ceil(shift * np.sqrt(rate)).astype(int)
    X[is_outlier, 0] += leverage
    return Case(poisson_model, {"X": X, "y": y}, {"a": 1.5, "b": b}, is_outlier)


def make_gamma_case(rng, n=300, share=0.0, shift=0.0, shape=10.0):
    X, b, is_outlier = draw_covariates(rng, n, 2), np.array([0.5, -0.3]), mark_first_rows(n, share)
    y = np.exp(1 + X @ b) * (rng.gamma(shape, 1 / shape, n) + is_outlier * shift / np.sqrt(shape))
    return Case(gamma_model, {"X": X, "y": y}, {"a": 1, "b": b, "shape": shape}, is_outlier)


def make_near_zero_case(rng, n=300, share=0.05, value=1e-8):
    """Zeros have been replaced by a small number, to suit a Gamma."""
    case = make_gamma_case(rng, n, share, shape=2.0)
    case.data["y"][case.is_outlier] = value
    return case


def make_skewed_sentinel_case(rng, n=500, share=0.05, value=99):
    """The predicted mean is zero, or so large that no value has a low density for it."""
    case = make_gamma_case(rng, n, share, shape=0.8)
    case.data["X"][case.is_outlier, 0] = value
    return case


def make_logistic_case(rng, n=200, p=2, points=0, correlation=0.0, a=0.3):
    X, b, is_outlier = (
        draw_covariates(rng, n, p, correlation),
        np.resize([2.0, -1.0], p) / np.sqrt(p),
        mark_first_rows(n, points / n),
    )
    y = rng.binomial(1, special.expit(a + X @ b))
    X[is_outlier, 0], y[is_outlier] = 15, 0
    return Case(logistic_model, {"X": X, "y": y}, {"a": a, "b": b}, is_outlier)


def make_intercepts_case(rng, n=300, groups=30, share=0.0, shift=0.0, p=1):
    X, group, is_outlier = (
        draw_covariates(rng, n, p),
        rng.integers(groups, size=n),
        mark_first_rows(n, share),
    )
    y = 1 + X.sum(1) + rng.normal(size=groups)[group] + rng.normal(size=n) + shift * is_outlier
    data = {"X": X, "group": group, "groups": groups, "y": y}
    return Case(intercepts_model, data, {"a": 1, "b": np.ones(p), "sigma": 1, "tau": 1}, is_outlier)


def make_mixture_case(rng, n=300, share=0.0):
    is_outlier = mark_first_rows(n, share)
    y = np.where(rng.random(n) < 0.4, -3, 2) + rng.normal(size=n)
    y[is_outlier] = rng.choice([-1, 1], is_outlier.sum()) * rng.uniform(12, 40, is_outlier.sum())
    return Case(mixture_model, {"y": y}, {"centres": np.array([-3, 2]), "sigma": 1}, is_outlier)
