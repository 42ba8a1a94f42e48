"""Generated models mean to us what they mean to stock NumPyro."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.model.program import get_site_values
from rhobayes_numpyro.model.reader import read_model, read_structure

ROW_COUNT, DRAW_COUNT = 12, 1000
ROWS = np.arange(ROW_COUNT)
KEEP = ROWS % 5 != 2


class UndeclaredLogistic(dist.Distribution):
    """Its attributes are no pytree fields."""

    support = dist.constraints.real

    def __init__(self, location, scale):
        self.location, self.spread = location, scale
        super().__init__(jnp.shape(location))

    def sample(self, key, sample_shape=()):
        return self.location + self.spread * jax.random.logistic(key, self.shape(sample_shape))

    def log_prob(self, value):
        return jax.scipy.stats.logistic.logpdf(value, self.location, self.spread)


# Each is a raw column, and what the model does to it.
PREPROCESSING = {
    "unix seconds": (1_700_000_000 + 7 * ROWS, lambda t: (t - t[0]) / 80),
    "float seconds": (1.7e9 + 0.25 * ROWS, lambda t: (t - t.mean()) / t.std()),
    "date integer": (20240101 + 2 * ROWS, lambda t: t % 100 / 25),
    "fourth power": (300 + 5 * ROWS, lambda t: t**4 / 1e10),
    "ranks": (np.sin(ROWS), lambda t: stats.rankdata(t) / ROW_COUNT),
    "timestamps": (
        np.datetime64("2024-01-01T00:00:00", "us") + ROWS * np.timedelta64(3, "s"),
        lambda t: (t - t[0]) / np.timedelta64(1, "m"),
    ),
    "categories": (np.array(list("abc" * 4)), lambda t: np.unique(t, return_inverse=True)[1] / 2),
}
CONTAINERS = {
    "arrays": lambda columns: columns,
    "lists": lambda columns: {
        k: v.tolist() if v.dtype.kind in "if" else v for k, v in columns.items()
    },
    "pandas series": lambda columns: {k: pd.Series(v, ROWS[::-1]) for k, v in columns.items()},
    "polars series": lambda columns: {k: pl.Series(v) for k, v in columns.items()},
    "pandas frame": lambda columns: pd.DataFrame(columns | {"note": ["text"] * ROW_COUNT}),
    "polars frame": lambda columns: pl.DataFrame(columns | {"note": ["text"] * ROW_COUNT}),
    "arrow table": lambda columns: pa.table(columns | {"note": ["text"] * ROW_COUNT}),
}
LIKELIHOODS = {
    "normal": lambda mean, scale: dist.Normal(mean, scale),
    "custom": UndeclaredLogistic,
    "counts": lambda mean, scale: dist.GeometricLogits(mean - scale),
    "censored": lambda mean, scale: dist.RightCensoredDistribution(
        dist.LogNormal(mean, scale), ROWS % 3 == 0
    ),
    "truncated": lambda mean, scale: dist.TruncatedNormal(mean, scale, low=0.0),
    "reflected": lambda mean, scale: dist.TransformedDistribution(
        dist.Exponential(scale * jnp.exp(mean)),
        dist.transforms.AffineTransform(9.0, -1.0, dist.constraints.positive),
    ),
    "mixture": lambda mean, scale: dist.MixtureGeneral(
        dist.Categorical(jnp.array([0.3, 0.7])),
        [dist.Normal(mean, scale), UndeclaredLogistic(-mean, 1.0)],
    ),
}
CONTEXTS = {
    "none": contextlib.nullcontext,
    "plate": lambda: numpyro.plate("rows", ROW_COUNT),
    "mask": lambda: handlers.mask(mask=KEEP),
    "scale": lambda: handlers.scale(scale=1.0 + ROWS % 3),
    "scope": lambda: handlers.scope(prefix="lab", divider="_"),
    "scalar scale": lambda: handlers.scale(scale=0.5),
    "flag": rb.robust,
}
HANDLERS = {
    "none": lambda model: model,
    "condition": lambda model: handlers.condition(model, {"scale": 0.7}),
    "substitute": lambda model: handlers.substitute(model, {"gain": 0.6}),
    "reparam": lambda model: handlers.reparam(model, {"slope": LocScaleReparam(0)}),
    "block": lambda model: handlers.block(
        handlers.condition(model, {"scale": 1.2}), hide=["scale"]
    ),
    "lift": lambda model: handlers.lift(model, {"gain": dist.Beta(2, 2)}),
    "infer_config": lambda model: handlers.infer_config(model, lambda site: {"note": 1}),
}


def draw_walk():
    def advance(previous, _):
        level = numpyro.sample("level", dist.Uniform(previous - 0.2, previous + 0.1))
        return level, level

    return scan(advance, 0.0, None, length=ROW_COUNT)[1]


def draw_groups():
    with numpyro.plate("groups", 3):
        return numpyro.sample("effect", dist.Normal(0, 0.3))[ROWS % 3]


def draw_bounded():
    return numpyro.sample("low", dist.Uniform(0, numpyro.sample("high", dist.Exponential(2.0))))


def add_factor():
    shift = numpyro.sample("shift", dist.Normal())
    numpyro.factor("penalty", -(shift**4))
    return shift


OFFSETS = {
    "none": lambda: 0.0,
    "scan": draw_walk,
    "groups": draw_groups,
    "dependent support": draw_bounded,
    "simplex": lambda: numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))[ROWS % 3],
    "factor": add_factor,
    "event": lambda: numpyro.sample("pair", dist.Normal().expand([2]).to_event(1)).prod(),
}
FEATURES = PREPROCESSING, CONTAINERS, LIKELIHOODS, CONTEXTS, HANDLERS, OFFSETS


def generate_recipes(round_count):
    """In each round, every choice of every feature occurs once."""
    rng = np.random.default_rng(0)
    for _ in range(round_count):
        yield from zip(
            *(rng.permutation(list(choices)).tolist() for choices in FEATURES), strict=True
        )


def build_case(recipe):
    (column, preprocess), contain, likelihood, context, handle, offset = (
        choices[name] for choices, name in zip(FEATURES, recipe, strict=True)
    )

    def model(t, y):
        slope = numpyro.sample("slope", dist.Normal(0.2, 0.5))
        scale = numpyro.sample("scale", dist.LogNormal(0, 0.3))
        x = numpyro.param("gain", 0.9) * preprocess(np.asarray(t))
        mean = numpyro.deterministic("mean", slope * x + offset())
        with context():
            numpyro.sample("y", likelihood(mean, scale), obs=y)

    def run_handled(t, y):
        return handle(model)(t, y)

    columns = {"t": column, "y": 1.0 + ROWS % 4}
    return run_handled, columns, contain(columns)


@pytest.mark.parametrize("recipe", list(generate_recipes(2)), ids=", ".join)
def test_density_deterministic_sites_and_predictions_agree(recipe):
    model, columns, data = build_case(recipe)
    model_data = read_model(model, data)
    pure = model_data.model
    theta = np.random.default_rng(1).normal(0, 0.5, model_data.d).astype(np.float32)

    @jax.jit
    def evaluate_both(theta):
        prior, l = pure.evaluate(theta)
        sites, latents = get_site_values(pure, theta, None), pure.constrain(theta)
        stock = handlers.trace(handlers.substitute(model, latents)).get_trace(**columns)
        energy = potential_energy(model, (), columns, pure.split(theta))
        return prior + l @ model_data.weights, -energy, sites, {k: stock[k]["value"] for k in sites}

    density, expected_density, sites, expected_sites = jax.device_get(evaluate_both(theta))
    assert np.isfinite(density) and density == pytest.approx(expected_density, rel=1e-4)
    assert "mean" in sites
    for name, value in sites.items():
        np.testing.assert_allclose(value, expected_sites[name], rtol=1e-4, atol=1e-6)

    draws = {
        p.name: np.repeat(sites[p.name][None], DRAW_COUNT, 0) for p in model_data.layout.parameters
    }
    posterior = {
        name: (["chain", "draw", *(f"{name}_{i}" for i in range(v.ndim - 1))], v[None])
        for name, v in draws.items()
    }
    found = rb.predict(xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)}), model, data)
    expected = Predictive(model, draws)(jax.random.key(0), columns["t"], None)
    name = model_data.layout.sites[0].name
    np.testing.assert_allclose(found["mean"][0], expected["mean"], rtol=1e-4, atol=1e-6)
    assert stats.ks_2samp(found[name].values[0], expected[name], method="asymp").pvalue.min() > 1e-5


@pytest.mark.parametrize("recipe", list(generate_recipes(1)), ids=", ".join)
def test_other_float_data_share_the_program(recipe):
    model, columns, _ = build_case(recipe)
    other = {"t": columns["t"][::-1], "y": columns["y"] + 1}
    first, second = (read_structure(model, data, True).model for data in (columns, other))
    assert first.program == second.program
    assert not np.array_equal(first.compute_fingerprint(), second.compute_fingerprint())
