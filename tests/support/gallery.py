"""Varied models with clean data drawn from them. Several follow ideas in NumPyro's example gallery.

Each function takes a NumPy generator and gives (model, data, outlier). Setting an observation of
`y` to `outlier` makes it a gross one; None says that no value would be.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import special

import rhobayes_numpyro as rb
from tests.support import scenarios

GALLERY = {}


def register_example(function):
    GALLERY[function.__name__.removeprefix("make_")] = function
    return function


def _make_grouped(rng, centered):
    group = np.r_[np.arange(30), rng.integers(20, size=170)]  # ten groups have one member
    X = rng.normal(size=(200, 1))
    y = 1 + X[:, 0] + rng.normal(size=30)[group] + rng.normal(size=200)
    return (
        scenarios.intercepts_model,
        {"X": X, "group": group, "groups": 30, "y": y, "centered": centered},
        25.0,
    )


@register_example
def make_centred_groups(rng):
    return _make_grouped(rng, True)


@register_example
def make_non_centred_groups(rng):
    return _make_grouped(rng, False)


@register_example
def make_eight_schools(rng):
    @handlers.reparam(config={"theta": LocScaleReparam(0)})
    def model(se, y):
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(5))
        with plate("schools", len(y)):
            sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), se), obs=y)

    se = rng.uniform(9, 18, 8)
    return model, {"se": se, "y": rng.normal(4, np.hypot(se, 3))}, 500.0


@register_example
def make_latent_per_observation(rng):
    def model(y):
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(2))
        with plate("units", len(y)):
            sample("y", dist.Normal(mu + tau * sample("z", dist.Normal()), 1.0), obs=y)

    return model, {"y": rng.normal(1, np.sqrt(2), 60)}, 40.0


@register_example
def make_horseshoe(rng):
    def model(X, y):
        tau, sigma = sample("tau", dist.HalfCauchy(0.1)), sample("sigma", dist.LogNormal(0, 0.5))
        with plate("columns", X.shape[1]):
            local, z = sample("local", dist.HalfCauchy(1)), sample("z", dist.Normal())
        b = deterministic("b", z * 3 * tau * local / jnp.hypot(3, tau * local))
        sample("y", dist.Normal(X @ b, sigma), obs=y)

    X = rng.normal(size=(50, 60))
    return model, {"X": X, "y": X[:, :3] @ [2, -2, 1.5] + rng.normal(size=50)}, 60.0


@register_example
def make_spline(rng):
    def model(B, y):
        tau, sigma = sample("tau", dist.HalfNormal(1)), sample("sigma", dist.HalfNormal(1))
        steps = sample("steps", dist.Normal().expand([B.shape[1]]))
        sample("y", dist.Normal(B @ jnp.cumsum(tau * steps), sigma), obs=y)

    x = rng.uniform(0, 1, 120)
    B = np.maximum(1 - 19 * np.abs(x[:, None] - np.linspace(0, 1, 20)), 0)
    return model, {"B": B, "y": np.sin(6 * x) + 0.3 * rng.normal(size=120)}, 6.0


@register_example
def make_logistic(rng):
    return scenarios.logistic_model, scenarios.make_logistic_case(rng).data, None


@register_example
def make_binomial(rng):
    def model(X, trials, y):
        sample("y", dist.Binomial(trials, logits=scenarios.sample_predictor(X)), obs=y)

    X, trials = rng.normal(size=(100, 1)), rng.integers(40, 60, 100)
    return (
        model,
        {"X": X, "trials": trials, "y": rng.binomial(trials, special.expit(X[:, 0] / 2 - 2))},
        40,
    )


@register_example
def make_categorical(rng):
    def model(X, y):
        W = sample("W", dist.Normal(0, 3).expand([2, 2]))
        sample("y", dist.Categorical(logits=jnp.pad(X @ W, ((0, 0), (1, 0)))), obs=y)

    X = rng.normal(size=(200, 2))
    return (
        model,
        {"X": X, "y": np.argmax(np.c_[np.zeros(200), X] + rng.gumbel(size=(200, 3)), 1)},
        7,
    )


@register_example
def make_negative_binomial(rng):
    def model(X, y):
        sample(
            "y",
            dist.NegativeBinomial2(
                jnp.exp(scenarios.sample_predictor(X)), sample("k", dist.LogNormal(1, 1))
            ),
            obs=y,
        )

    X = rng.normal(size=(200, 1))
    return (
        model,
        {"X": X, "y": rng.poisson(np.exp(1.5 + X[:, 0] / 2) * rng.gamma(2, 0.5, 200))},
        400,
    )


@register_example
def make_zero_inflated(rng):
    def model(y):
        gate, rate = sample("gate", dist.Beta(1, 1)), sample("rate", dist.LogNormal(1, 2))
        sample("y", dist.ZeroInflatedPoisson(gate, rate), obs=y)

    return model, {"y": rng.poisson(8, 300) * (rng.random(300) > 0.85)}, 90


@register_example
def make_beta(rng):
    def model(X, y):
        mean = jax.nn.sigmoid(scenarios.sample_predictor(X))
        sample("y", dist.BetaProportion(mean, sample("precision", dist.LogNormal(3, 1))), obs=y)

    X = rng.normal(size=(150, 1))
    mean = special.expit(X[:, 0] / 2 - 1)
    return model, {"X": X, "y": rng.beta(30 * mean, 30 * (1 - mean))}, 0.99


@register_example
def make_multivariate_normal(rng):
    def model(y):
        mu, sd = (
            sample("mu", dist.Normal(0, 5).expand([3])),
            sample("sd", dist.HalfNormal(3).expand([3])),
        )
        L = sample("L", dist.LKJCholesky(3, 2.0))
        sample("y", dist.MultivariateNormal(mu, scale_tril=sd[:, None] * L), obs=y)

    return model, {"y": scenarios.draw_covariates(rng, 150, 3, 0.6)}, [5.0, -5.0, 5.0]


@register_example
def make_censored_survival(rng):
    def model(X, censored, y):
        time = dist.Weibull(
            jnp.exp(scenarios.sample_predictor(X)), sample("shape", dist.LogNormal(0, 1))
        )
        sample("y", dist.RightCensoredDistribution(time, censored), obs=y)

    X, end = rng.normal(size=(200, 1)), rng.uniform(0.5, 4, 200)
    time = np.exp(X[:, 0] / 2) * rng.weibull(1.5, 200)
    return model, {"X": X, "censored": time > end, "y": np.minimum(time, end)}, 200.0


@register_example
def make_mixture(rng):
    def model(y):
        ordered = dist.TransformedDistribution(
            dist.Normal(0, 3).expand([2]), dist.transforms.OrderedTransform()
        )
        means, p = sample("means", ordered), sample("p", dist.Dirichlet(jnp.ones(2)))
        parts = dist.Normal(means, sample("sd", dist.LogNormal(0, 1).expand([2])))
        sample("y", dist.MixtureSameFamily(dist.Categorical(p), parts), obs=y)

    return model, scenarios.make_mixture_case(rng).data, 60.0


@register_example
def make_enumerated_labels(rng):
    def model(y):
        low, step = sample("low", dist.Normal(0, 5)), sample("step", dist.HalfNormal(10))
        p, sd = sample("p", dist.Beta(2, 2)), sample("sd", dist.HalfNormal(3))
        with plate("units", len(y)):
            label = sample("label", dist.Bernoulli(p), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(low + step * label, sd), obs=y)

    return model, scenarios.make_mixture_case(rng).data, 60.0


@register_example
def make_saturation_curve(rng):
    def model(x, y):
        top, half = sample("top", dist.LogNormal(1, 2)), sample("half", dist.LogNormal(0, 2))
        sample("y", dist.Normal(top * x / (half + x), sample("sigma", dist.HalfNormal(2))), obs=y)

    x = rng.uniform(0, 10, 100)
    return model, {"x": x, "y": 5 * x / (2 + x) + 0.3 * rng.normal(size=100)}, 12.0


@register_example
def make_autoregression(rng):
    def model(y):
        level, phi = sample("level", dist.Normal(0, 5)), sample("phi", dist.Uniform(-1, 1))
        sigma = sample("sigma", dist.HalfNormal(2))

        def step(last, value):
            return sample("y", dist.Normal(level + phi * last, sigma), obs=value), None

        scan(step, 0.0, y)

    y = np.zeros(200)
    for t in range(200):
        y[t] = 0.5 + 0.6 * y[t - 1] + rng.normal()
    return model, {"y": y}, 30.0


@register_example
def make_local_level(rng):
    def model(y):
        drift, sigma = sample("drift", dist.LogNormal(-1, 0.5)), sample("sigma", dist.HalfNormal(2))

        def step(last, value):
            level = last + drift * sample("shock", dist.Normal())
            sample("y", dist.Normal(level, sigma), obs=value)
            return level, None

        scan(step, 0.0, y)

    return model, {"y": np.cumsum(0.3 * rng.normal(size=60)) + rng.normal(size=60)}, 30.0


@register_example
def make_clusters(rng):
    def model(y):
        noise = dist.Normal(sample("mu", dist.Normal(0, 5)), sample("sigma", dist.HalfNormal(3)))
        sample("y", noise.expand([20]).to_event(1), obs=y)

    return model, {"y": rng.normal(size=(60, 20))}, 4.0


@register_example
def make_two_sites(rng):
    def model(y, counts):
        mu = sample("mu", dist.Normal(0, 5))
        sample("y", dist.Normal(mu, sample("sigma", dist.HalfNormal(3))), obs=y)
        sample("counts", dist.Poisson(jnp.exp(mu)), obs=counts)

    return model, {"y": rng.normal(1, 1, 80), "counts": rng.poisson(np.e, 60)}, 20.0


@register_example
def make_flagged_factor(rng):
    def model(y):
        mu, scale = sample("mu", dist.Normal(0, 5)), sample("scale", dist.HalfNormal(3))
        with rb.robust():
            factor("y", -jnp.abs(y - mu) / scale - jnp.log(2 * scale))

    return model, {"y": rng.laplace(1, 1, 150)}, 50.0


@register_example
def make_heavy_tails(rng):
    def model(y):
        mu, sigma = sample("mu", dist.Normal(0, 5)), sample("sigma", dist.HalfNormal(5))
        sample("y", dist.LogNormal(mu, sigma), obs=y)

    return model, {"y": rng.lognormal(1, 2, 200)}, 1e12


@register_example
def make_rounded(rng):
    return scenarios.location_model, {"y": np.round(0.45 * rng.normal(size=200))}, 20.0


@register_example
def make_tied(rng):
    return scenarios.location_model, {"y": rng.normal(size=200) * (rng.random(200) > 0.6)}, 20.0


@register_example
def make_rare_counts(rng):
    X = rng.normal(size=(400, 1))
    return scenarios.poisson_model, {"X": X, "y": rng.poisson(np.exp(X[:, 0] / 2 - 2.5))}, 30


def add_outliers(data, outlier, share=0.03):
    """The data with evenly spaced gross values of `y`, and their rows."""
    y = data["y"].copy()
    rows = np.linspace(2, len(y) - 3, max(int(share * len(y)), 1)).astype(int)
    y[rows] = outlier
    return data | {"y": y}, rows
