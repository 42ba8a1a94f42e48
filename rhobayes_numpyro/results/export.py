"""Draws of θ as a fit: every site, the pointwise log-likelihood and the outlier probabilities."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ..contamination.residual_summary import SiteResiduals
from ..model.density import log_density
from ..model.layout import Observed
from ..model.program import Model, get_site_values
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float, draw_key, split_batches
from ..numerics.compilation import bind_jax_config, jit_program
from ..validation import check_draw_memory
from ..version import __version__
from .container import FORMAT_VERSION, RHO_GROUP, Fit, make_container
from .diagnosis_text import SiteReport
from .labels import Labels, get_stored_name
from .lazy import make_lazy_array

OutputKey = tuple[str, str]  # group and site
_PREDICTIVE_GROUP = "posterior_predictive"
_MAX_EAGER_SIZE = 2**24  # values of a site over all draws; more are computed on demand


def _compute_outputs(
    model: Model, theta: jax.Array, key: jax.Array, include_predictive: bool = False
) -> dict[OutputKey, jax.Array]:
    log_prior, l = model.evaluate(theta)
    layout, trace = model.layout, model.trace(theta, key)
    result = {
        ("posterior", name): value for name, value in get_site_values(model, theta, key).items()
    }
    result |= {
        ("log_likelihood", site.name): l[site_slice].reshape(site.shape)
        for site, site_slice in layout.slices
    }
    for site in (trace[s.name] for s in layout.ordinary_sites if not s.is_factor):
        result["log_likelihood", site["name"]] = log_density(site["fn"], site["value"])
    for i, site in enumerate(
        s
        for s in layout.sites + layout.ordinary_sites
        if include_predictive and _is_replicable(model, s)
    ):
        draw = trace[site.name]["fn"].expand(site.shape).sample(jax.random.fold_in(key, 2**30 + i))
        result[_PREDICTIVE_GROUP, site.name] = draw.astype(int if site.is_discrete else float)
    return result | {("prior", ""): log_prior}


def _select_outputs(
    model: Model, thetas: jax.Array, keys: jax.Array, requested: frozenset[OutputKey]
) -> dict[OutputKey, jax.Array]:
    include_predictive = any(group == _PREDICTIVE_GROUP for group, _ in requested)
    found = jax.vmap(lambda t, k: _compute_outputs(model, t, k, include_predictive))(
        thetas, jax.random.wrap_key_data(keys)
    )
    return {name: found[name] for name in requested}


_evaluate_outputs = jit_program(_select_outputs, static=("requested",))
_trace_outputs = jit_program(lambda model, theta: _compute_outputs(model, theta, jax.random.key(0)))


def _is_replicable(model: Model, site: Observed) -> bool:
    return site.can_sample or (site.name in model.layout.marginalized_sites and not site.is_factor)


class OutlierSummary(NamedTuple):
    """The flat floor and outlier probabilities; and by site, the residuals and their diagnoses."""

    log_floor: np.ndarray
    probability: np.ndarray
    residuals: tuple[SiteResiduals, ...]
    reports: list[SiteReport]


class Exporter:
    """Checks the labels and the memory when it is made, before any time goes into sampling."""

    def __init__(
        self,
        model_data: ModelData,
        shape: tuple[int, int],
        coords: Mapping | None,
        dims: Mapping | None,
    ) -> None:
        self.model_data, self.shape = model_data, shape
        self.batch_size = int(np.clip(2**22 // (len(model_data.weights) + model_data.d), 1, 250))
        check_draw_memory(*shape, model_data.d, "num_samples")
        self.output_specs = _trace_outputs.trace(
            model_data.model, as_default_float(np.zeros(model_data.d))
        ).out_info
        parameters = {("posterior", p.name) for p in model_data.layout.parameters}
        self.eager_outputs = frozenset(
            k
            for k, v in self.output_specs.items()
            if k in parameters or math.prod(shape) * v.size <= _MAX_EAGER_SIZE
        )
        shapes = {
            name: v.shape for (group, name), v in self.output_specs.items() if group == "posterior"
        }
        shapes |= {
            s.name: s.shape + s.event_shape
            for s in model_data.layout.sites + model_data.layout.ordinary_sites
        }
        self.labels = Labels(model_data, shapes, coords, dims)

    def _evaluate(
        self, thetas: np.ndarray, keys: np.ndarray, requested: frozenset[OutputKey]
    ) -> dict[OutputKey, np.ndarray]:
        parts = [
            jax.device_get(_evaluate_outputs(self.model_data.model, *batch, requested=requested))
            for batch in zip(
                split_batches(thetas, self.batch_size),
                split_batches(keys, self.batch_size),
                strict=True,
            )
        ]
        return {
            name: np.concatenate([part[name] for part in parts])[: len(thetas)]
            for name in requested
        }

    def compile(self) -> None:
        self._evaluate(
            as_default_float(np.zeros((1, self.model_data.d))),
            np.zeros((1, 2), np.uint32),
            self.eager_outputs,
        )

    def compute_log_prior(self, thetas: np.ndarray) -> np.ndarray:
        keys = np.zeros((len(thetas), 2), np.uint32)
        return self._evaluate(as_default_float(thetas), keys, self.eager_outputs)["prior", ""]

    def make_lazy(self, compute: Callable, shape: tuple = (), dtype: DTypeLike = float) -> Any:
        """An array by chain and draw. `compute(indices)` evaluates the draws that are read."""
        return make_lazy_array(bind_jax_config(compute), self.shape + shape, dtype)

    def compute_arrays(
        self, thetas: np.ndarray, rng: np.random.Generator
    ) -> dict[str, dict[str, Any]]:
        """By group and site, arrays with chain and draw as their leading axes."""
        layout, thetas = (
            self.model_data.layout,
            as_default_float(thetas.reshape(-1, self.model_data.d)),
        )
        keys = draw_key(rng, len(thetas))
        eager_values = self._evaluate(thetas, keys, self.eager_outputs)

        def compute(name: OutputKey, indices: np.ndarray) -> np.ndarray:
            return self._evaluate(thetas[indices], keys[indices], frozenset([name]))[name]

        specs = {
            ("posterior", p.name): None for p in layout.parameters
        } | self.output_specs  # in the model's order
        for site in (
            s
            for s in layout.sites + layout.ordinary_sites
            if _is_replicable(self.model_data.model, s)
        ):
            dtype = jax.dtypes.canonicalize_dtype(int if site.is_discrete else float)
            specs[_PREDICTIVE_GROUP, site.name] = jax.ShapeDtypeStruct(
                site.shape + site.event_shape, dtype
            )
        result: dict[str, dict] = collections.defaultdict(dict)
        for name, spec in specs.items():
            result[name[0]][name[1]] = (
                eager_values[name].reshape(self.shape + spec.shape)
                if name in eager_values
                else self.make_lazy(functools.partial(compute, name), spec.shape, spec.dtype)
            )
        return result

    def make_fit(
        self,
        arrays: dict,
        stats: dict,
        outlier_summary: OutlierSummary | None,
        attrs: dict[str, Any],
    ) -> Fit:
        """`outlier_summary` is None for ordinary Bayes."""
        model_data, dataset = self.model_data, self.labels.make_dataset
        observed = {
            s.name: np.broadcast_to(model_data.values[s.name], s.shape + s.event_shape).copy()
            for s in model_data.layout.sites + model_data.layout.ordinary_sites
            if not s.is_factor
        }
        if flat_priors := model_data.model.flat_priors:
            for site, site_slice in model_data.layout.slices:
                if (imputed := np.asarray(flat_priors.imputed)[site_slice]).any():
                    observed[site.name][imputed.reshape(site.shape)] = np.nan
        groups = {
            "posterior": dataset(arrays["posterior"]),
            "log_likelihood": dataset(arrays["log_likelihood"]),
            "posterior_predictive": dataset(arrays[_PREDICTIVE_GROUP]),
            "sample_stats": dataset(stats, sites=dict.fromkeys(stats)),
            "observed_data": dataset(observed, has_sample_dims=False),
        }
        if outlier_summary is not None:
            columns = {
                "log_floor": outlier_summary.log_floor,
                "probability": np.where(model_data.is_active, outlier_summary.probability, np.nan),
            }
            if outlier_summary.residuals:
                z = np.concatenate([site.z for site in outlier_summary.residuals])
                columns["residual"] = as_default_float(np.where(model_data.is_active, z, np.nan))
            named = [
                (f"{site.name}_{k}", site, v[site_slice])
                for site, site_slice in model_data.layout.slices
                for k, v in columns.items()
            ]
            groups[RHO_GROUP] = dataset(
                {k: v.reshape(site.shape) for k, site, v in named},
                False,
                {k: site.name for k, site, _ in named},
            )
            for i, own in enumerate(outlier_summary.residuals):
                stored = groups[RHO_GROUP][
                    get_stored_name(f"{model_data.layout.sites[i].name}_residual")
                ].attrs
                stored["signed"] = int(own.is_signed)
                stored |= outlier_summary.reports[i].attrs if outlier_summary.reports else {}
        provenance = {
            "inference_library": "rhobayes_numpyro",
            "inference_library_version": __version__,
            "format_version": FORMAT_VERSION,
        }
        return make_container({k: v for k, v in groups.items() if v}, provenance | attrs)
