"""User code is traced when the user calls us, and never later."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import cond, scan
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.mcmc import chains
from rhobayes_numpyro.model.program import get_site_values
from rhobayes_numpyro.model.reader import read_model, read_structure
from tests.support.fitting import compute_pointwise, fit_model, get_mean
from tests.support.models import NOISE, X, known_scale_model, line_model
from tests.support.reference import compute_contrast


def make_normal(settings):
    return lambda y: sample("y", dist.Normal(sample("mu", dist.Normal()), settings["sd"]), obs=y)


def make_custom(settings):
    class Bell(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, center):
            self.center = center
            super().__init__()

        def sample(self, key, sample_shape=()):
            return self.center + settings["sd"] * jax.random.normal(key, sample_shape)

        def log_prob(self, value):
            return jax.scipy.stats.norm.logpdf(value, self.center, settings["sd"])

    return lambda y: sample("y", Bell(sample("mu", dist.Normal())), obs=y)


def make_transformed(settings):
    class Stretch(dist.transforms.ParameterFreeTransform):
        def __call__(self, x):
            return x * settings["sd"]

        def _inverse(self, y):
            return y / settings["sd"]

        def log_abs_det_jacobian(self, x, y, intermediates=None):
            return jnp.full_like(x, jnp.log(settings["sd"]))

    def model(y):
        base = dist.Normal(sample("mu", dist.Normal()))
        sample("y", dist.TransformedDistribution(base, Stretch()), obs=y)

    return model


@pytest.mark.parametrize("make_model", [make_normal, make_custom, make_transformed])
def test_a_geometry_ignores_later_changes_and_a_new_one_sees_them(make_model):
    settings = {"sd": 1.0}
    model = make_model(settings)
    geometry = rb.Geometry(model, (NOISE,))
    settings["sd"] = 8.0
    assert geometry.distance({"mu": 0.0}, {"mu": 1.0}) == pytest.approx(0.343, abs=0.01)
    found = compute_pointwise(model, (NOISE,), {"mu": 0.0})
    np.testing.assert_allclose(found, stats.norm(0, 8).logpdf(NOISE), rtol=1e-5)


def test_a_statistic_ignores_later_changes_to_its_arrays():
    y, scale = NOISE.astype(np.float32), np.ones(100, np.float32)

    def model(y):
        shift = jax.jit(lambda mu: mu * scale)(sample("mu", dist.Normal()))
        sample("y", dist.Normal(shift, scale), obs=y)

    statistic = rb.statistic(model, (y,), rb.Rho(background=None, competitor=rb.Grid({"mu": [0]})))
    y += 5
    scale *= 3
    expected = compute_contrast(stats.norm(1).logpdf(NOISE), stats.norm.logpdf(NOISE))
    assert statistic({"mu": 1.0}) == pytest.approx(expected, abs=1e-3)


def test_a_renamed_deterministic_site_has_its_new_name():
    def make_model(name):
        return lambda y: sample(
            "y", dist.Normal(numpyro.deterministic(name, 2 * sample("b", dist.Normal()))), obs=y
        )

    for name in ("old", "new"):
        model = read_structure(make_model(name), (NOISE,), True).model
        assert list(get_site_values(model, jnp.zeros(1), None)) == ["b", name]


def test_a_deterministic_dict_gives_one_site_for_each_entry():
    def model(y):
        mu = sample("mu", dist.Normal())
        numpyro.deterministic("powers", {"square": mu**2, "cube": mu**3})
        sample("y", dist.Normal(mu), obs=y)

    found = get_site_values(read_structure(model, (NOISE,), True).model, jnp.full(1, 2.0), None)
    assert found == {"mu": 2, "powers/square": 4, "powers/cube": 8}


def test_a_fit_is_saved_whole_after_its_model_has_changed(tmp_path):
    state = {"x": X}
    result = fit_model(lambda y: line_model(state["x"], y), (3 * X + NOISE,))
    state.clear()
    result.to_netcdf(tmp_path / "fit.nc")
    saved = az.from_netcdf(tmp_path / "fit.nc")
    assert len(saved.children) == 6
    assert saved.attrs["inference_library_version"] == rb.__version__
    replicas = saved.posterior_predictive.y.mean(("chain", "draw"))
    np.testing.assert_allclose(replicas, get_mean(saved, "a") + get_mean(saved, "b") * X, atol=0.1)


def test_a_random_param_has_one_value_in_the_fit_the_export_and_predictions():
    def model(x, y=None):
        slopes = numpyro.param("w", lambda key: jax.random.normal(key, (8,)))
        features = jnp.tanh(x[:, None] * slopes + jnp.linspace(-1, 1, 8))
        mean = numpyro.deterministic("mean", features @ sample("c", dist.Normal(0, 3).expand([8])))
        sample("y", dist.Normal(mean, 0.5), obs=y)

    result = fit_model(model, (X, 2 * X + 0.5 * NOISE))
    assert np.sqrt(np.mean((get_mean(result, "mean") - 2 * X) ** 2)) < 0.3
    found = rb.predict(result, model, (X[:5],))["mean"]
    np.testing.assert_allclose(found, result.posterior["mean"][..., :5], atol=1e-4)


@pytest.mark.parametrize("kind", ["random", "counter", "tracer"])
def test_a_model_that_differs_between_runs_is_refused(kind):
    rng, counter = np.random.default_rng(0), itertools.count()

    def model(y):
        mu = sample(kind, dist.Normal())
        offset = {
            "random": rng.normal(size=100),
            "counter": float(next(counter)),
            "tracer": float(isinstance(mu, jax.core.Tracer)),
        }
        sample("y", dist.Normal(mu + offset[kind]), obs=y)

    for _ in range(2):
        with pytest.raises(rb.ModelError, match="two runs.*site 'y', index"):
            read_model(model, (NOISE,))


def test_a_chaotic_model_is_not_taken_for_a_mismatch():
    def model(y):
        rate = 3.9 + sample("rate", dist.Uniform(0, 0.1))
        states = [0.3 * rate / 4]
        for _ in y[1:]:
            states.append(rate * states[-1] - rate * states[-1] ** 2)
        sample("y", dist.Normal(jnp.stack(states)), obs=y)

    assert read_model(model, (NOISE[:40],)).n == 40


def test_latents_inside_scan_and_cond_are_drawn_in_order():
    def model(y):
        def advance(previous, value):
            level = sample("level", dist.Normal(previous))
            sample("y", dist.Normal(level), obs=value)
            return level, None

        branches = (lambda _, m=m: sample("start", dist.Normal(m, 0.1)) for m in (50.0, -50.0))
        scan(advance, cond(y.size > 0, *branches, None), y)

    model_data = read_model(model, (NOISE[:25],))
    assert model_data.prior_draws[:, 0] == pytest.approx(50, abs=0.5)
    last = model_data.prior_draws[:, -1]
    assert last.mean() == pytest.approx(50, abs=1.3) and last.std() == pytest.approx(5, rel=0.2)


def test_the_trace_grows_linearly_with_the_number_of_sites():
    def count_equations(site_count):
        def model(y):
            mu = sample("mu", dist.Normal())
            for i in range(site_count):
                sample(f"y{i}", dist.Normal(mu * (i + 0.5)), obs=y)

        pure = read_structure(model, (NOISE,), True).model
        return len(jax.make_jaxpr(pure.evaluate)(np.zeros(1, np.float32)).eqns)

    assert count_equations(100) <= 10 * count_equations(10)


@pytest.mark.parametrize(("backend", "expected"), [("gpu", "HIGHEST"), ("cpu", "DEFAULT")])
@pytest.mark.parametrize("repeat_count", [1, 50])  # a tall matrix has a product of its own
def test_matrix_products_have_full_precision_whatever_the_default(
    backend, expected, repeat_count, monkeypatch
):
    def model(x, y):
        sample("y", dist.Normal(x @ sample("b", dist.Normal().expand([2]))), obs=y)

    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    data = np.tile(np.c_[X, X], (repeat_count, 1)), np.tile(NOISE, repeat_count)
    with jax.default_matmul_precision("tensorfloat32"):
        pure = read_structure(model, data, True).model
        text = jax.jit(jax.grad(lambda t: pure.evaluate(t)[1].sum())).lower(jnp.ones(2)).as_text()
    products = [row for row in text.splitlines() if "dot_general" in row]
    assert products and all(f"[{expected}, {expected}]" in row for row in products)


def test_two_first_fits_may_run_in_two_threads():
    def fit_shifted(shift):
        return get_mean(
            fit_model(known_scale_model, (NOISE[:77] - NOISE[:77].mean() + shift,)), "mu"
        )

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit_shifted, (0, 3))) == pytest.approx([0, 3], abs=0.04)


def test_chain_threads_keep_the_callers_settings(monkeypatch):
    seen, block = set(), chains.run_block

    def record_settings(*args, **kwargs):
        seen.add((jax.default_prng_impl.value, jax.default_matmul_precision.value))
        return block(*args, **kwargs)

    record_settings.lower = block.lower
    monkeypatch.setattr(chains, "run_block", record_settings)
    with jax.default_prng_impl("rbg"), jax.default_matmul_precision("highest"):
        result = fit_model(known_scale_model, (NOISE[:77],))
    assert seen == {("rbg", "highest")}
    assert float(result.posterior_predictive.y.std()) == pytest.approx(1, abs=0.05)
