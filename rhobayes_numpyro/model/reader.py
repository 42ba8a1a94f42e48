"""Read a NumPyro model and its data into a `ModelData`, checking both."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.sharding import Mesh, NamedSharding
from numpyro.distributions.transforms import biject_to

from ..errors import ModelError
from ..numerics.arrays import Array, as_default_float, draw_key
from ..numerics.compilation import compile_async, jit_program
from .binding import bind_model
from .data import Arguments, Data, as_arguments, as_array, is_numeric
from .density import close_intervals, get_mask, get_support_bounds, unwrap_distribution
from .improper import resolve_flat_priors
from .layout import Layout, Observed, build_layout, make_enumeration_error, make_placeholder
from .program import Model, ModelProgram, fold_in_site
from .tracing import BoundModel, LatentSite, TracedModel
from .verify import compute_verification_terms, verify_model

MIN_OBSERVATION_COUNT = 3
PRIOR_DRAW_COUNT = 256


@dataclass
class ModelData:
    """A model with what is known of it before any fitting.

    `prior_draws` are values of θ, drawn with log-density `prior_log_density`.
    `has_parameter_dependent_support` says that the support of an observation depends on θ.
    `is_robust` is False for ordinary Bayes. Only `enable_safe_derivatives` changes an instance.
    """

    model: Model
    arguments: Arguments
    values: dict[str, np.ndarray]
    weights: np.ndarray
    prior_draws: np.ndarray
    prior_log_density: np.ndarray
    has_parameter_dependent_support: bool
    is_robust: bool

    @property
    def layout(self) -> Layout:
        return self.model.layout

    @cached_property
    def is_active(self) -> np.ndarray:
        return self.weights > 0

    @cached_property
    def n(self) -> int:
        return int(self.is_active.sum())

    @cached_property
    def d(self) -> int:
        return self.layout.dimension

    def enable_safe_derivatives(self) -> bool:
        """Switch to derivatives that survive an overflow, and return whether that is a change."""
        was_enabled, self.model = (
            self.model.uses_safe_derivatives,
            replace(self.model, uses_safe_derivatives=True),
        )
        return not was_enabled

    def describe_row(self, index: int) -> str:
        """Name one observation for an error message."""
        site, part = next((s, p) for s, p in self.layout.slices if p.start <= index < p.stop)
        value = self.get_rows(site)[index - part.start]
        shown = f" (value {value[0] if value.size == 1 else value})" if value.size else ""
        return f"site '{site.name}', index {index - part.start}{shown}"

    def get_rows(self, site: Observed) -> np.ndarray:
        """A site's values, one row for each observation."""
        values = np.broadcast_to(self.values[site.name], site.shape + site.event_shape)
        return values.reshape(site.size, math.prod(site.event_shape))

    def make_nan_error(self, where: str) -> ModelError:
        """The error for a density that is NaN whatever the parameters."""
        arrays = {k: as_array(v) for k, v in self.arguments.get_named().items()}
        names = [
            k
            for k, v in arrays.items()
            if is_numeric(v) and not np.isfinite(as_default_float(v)).all()
        ]
        cause = f"NaN or infinite values in {names}" if names else "a NaN input or a bad parameter"
        return ModelError(
            f"The density at {where} is NaN for every parameter value tried, because of {cause}. "
            "Drop or impute those rows, or exclude them with numpyro.handlers.mask."
        )


class UnvalidatedModel(NamedTuple):
    """A model that has been traced, and not yet checked."""

    model: Model
    arguments: Arguments
    binding: BoundModel


def _draw_prior(model: Model, key: jax.Array) -> tuple[jax.Array, ...]:
    """A prior that cannot be sampled is replaced by a standard Normal on θ."""
    layout = model.layout
    parameters = {p.name: p for p in layout.parameters}

    def choose(latent: LatentSite) -> Array | None:
        if latent.name not in parameters:
            return make_placeholder(latent)
        if parameters[latent.name].can_sample:
            return None
        if parameters[latent.name].is_discrete:
            levels = unwrap_distribution(latent.fn).enumerate_support(False).ravel()
            return jax.random.choice(fold_in_site(key, latent), levels, latent.shape)
        transform = biject_to(latent.fn.support)
        shape = transform.inverse_shape(latent.shape)
        return transform(jax.random.normal(fold_in_site(key, latent), shape))

    trace = model.run(choose, key)
    theta = model.unconstrain(trace)
    # A draw ignores the site's mask and its scale.
    unmasked_model = Model(model.arrays, model.program)
    prior_log_density: Any = sum(
        unmasked_model.compute_latent_log_density(
            trace[name] | {"fn": unwrap_distribution(trace[name]["fn"]), "scale": None},
            unconstrained,
        )
        if parameters[name].can_sample
        else jax.scipy.stats.norm.logpdf(unconstrained).sum()
        for name, unconstrained in model.split(theta).items()
    )
    boundary_sums = [
        sum(
            (
                jnp.sum(
                    jnp.where(get_mask(site["fn"]) & ~jnp.isinf(bound), jnp.arcsinh(bound), 0.0)
                )
                for bound in get_support_bounds(site["fn"])
            ),
            jnp.zeros(()),
        )
        for site in (trace[s.name] for s in layout.sites)
    ]
    return theta, prior_log_density, jnp.stack(boundary_sums)


@partial(jit_program, optimization_level=0)
def _inspect_model(model: Model, key: jax.Array) -> tuple:
    """Prior draws, with their densities and the sum of each site's support edges; and the data.

    The last result is the terms that `verify_model` takes.
    """
    draws = jax.lax.map(lambda k: _draw_prior(model, k), jax.random.split(key, PRIOR_DRAW_COUNT))
    layout, trace = model.layout, model.run(make_placeholder)
    values, bounds, masks = {}, {}, {}
    for name in {s.name for s in layout.sites + layout.ordinary_sites} | set(
        layout.marginalized_sites
    ):
        fn, value = trace[name]["fn"], jnp.asarray(trace[name]["value"])
        shape = jnp.broadcast_shapes(value.shape, fn.shape())
        values[name] = value
        if isinstance(unwrap_distribution(fn), dist.IntervalCensoredDistribution):
            bounds[name] = close_intervals(unwrap_distribution(fn), value)[1]
        masks[name] = jnp.broadcast_to(
            get_mask(fn), shape[: len(shape) - unwrap_distribution(fn).event_dim]
        )
    weights = []
    for site in layout.sites:
        scale = trace[site.name]["scale"]
        present = masks[site.name].reshape(*site.shape, -1).any(-1)
        weights.append(jnp.ravel(present * (1.0 if scale is None else scale)))
    flat = jnp.concatenate(weights).astype(float)
    flat = jnp.where(model.flat_priors.imputed, 0, flat) if model.flat_priors else flat
    return draws, values, bounds, masks, flat, compute_verification_terms(model)


def draw_from_prior(
    model_data: ModelData, rng: np.random.Generator, batch_count: int
) -> np.ndarray:
    """Up to `batch_count` × `PRIOR_DRAW_COUNT` values of θ from the prior."""
    draws = np.concatenate(
        [_inspect_model(model_data.model, draw_key(rng))[0][0] for _ in range(batch_count)]
    )
    return draws[np.isfinite(draws).all(1)].astype(float)


@jit_program
def _detect_label_dependence(model: Model, theta: jax.Array, key: jax.Array) -> jax.Array:
    """For each label site, whether one observation's label changes another's density."""

    def compute_density(name: str, index: Any) -> jax.Array:
        return model.compute_joint_log_density(model.trace(theta, labels={name: index}))

    dependences = []
    for p in model.layout.enumerated_latents:
        flip = jax.random.bernoulli(key, 0.5, p.shape)
        expected = jnp.where(
            flip, compute_density(p.name, p.level_count - 1), compute_density(p.name, 0)
        )
        mixed = compute_density(p.name, flip * (p.level_count - 1))
        dependences.append(~jnp.allclose(mixed, expected, 1e-3, 1e-3, equal_nan=True))
    return jnp.stack(dependences)


def _check_observations_finite(name: str, value: np.ndarray, masks: np.ndarray) -> None:
    masks = masks.reshape(masks.shape + (1,) * max(value.ndim - masks.ndim, 0))
    is_invalid = ~np.isfinite(value)
    if is_invalid.any() and (is_invalid := is_invalid & masks).any():
        index = int(np.flatnonzero(is_invalid)[0])
        raise ModelError(
            f"Site '{name}' has {is_invalid.sum()} NaN, missing or infinite observations, the first at "
            f"index {index} ({np.broadcast_to(value, is_invalid.shape).flat[index]}). Drop those rows, or "
            "exclude them with obs_mask= or numpyro.handlers.mask. Values beyond 3e38 need "
            "numpyro.enable_x64()."
        )


def read_model(model: Callable, data: Data | Arguments, robust: bool = True) -> ModelData:
    """Check the model and the data, and turn them into arrays and pure functions."""
    return validate_data(read_structure(model, data, robust), robust)


@lru_cache(maxsize=256)
def _make_program(
    traced: TracedModel, shapes: tuple, mesh: Mesh | None, robust: bool
) -> ModelProgram:
    layout = build_layout(traced, shapes, robust)
    return ModelProgram(traced, tuple(site.name for site in layout.sites), layout, mesh)


def get_mesh(arrays: tuple) -> Any:
    shardings = [a.sharding for a in arrays if len(a.sharding.device_set) > 1]
    return next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)


def read_structure(model: Callable, data: Data | Arguments, robust: bool) -> UnvalidatedModel:
    """The part of reading that compiles nothing, unless a prior is flat."""
    arguments = as_arguments(model, data)
    binding = bind_model(model, arguments)
    shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in binding.arrays)
    program = _make_program(binding.traced, shapes, get_mesh(binding.arrays), robust)
    if not program.layout.observation_count:
        raise ModelError(f"Sites {list(program.site_names)} hold 0 observations. Supply data.")
    pure_model = resolve_flat_priors(Model(binding.arrays, program), robust)
    return UnvalidatedModel(pure_model, arguments, binding)


def compile_validation_async(model: Model) -> Callable[[], object]:
    """`compile_async` for the program that `validate_data` runs."""
    return compile_async(_inspect_model, model, draw_key(np.random.default_rng(0)))


def validate_data(structure: UnvalidatedModel, robust: bool) -> ModelData:
    """Draw from the prior, and check the values of the data and the trace itself."""
    pure_model, arguments, binding = structure
    layout, key = pure_model.layout, draw_key(np.random.default_rng(0))
    draws, values, bounds, masks, weights, verification_terms = jax.device_get(
        _inspect_model(pure_model, key)
    )
    thetas, prior_log_density, boundary_sums = draws
    for name, value in (values | bounds).items():
        _check_observations_finite(name, value, masks[name])
    if not binding.is_staged:
        verify_model(pure_model, binding.call, verification_terms)
    usable = np.isfinite(thetas).all(1) & np.isfinite(prior_log_density)
    has_parameter_dependent_support = bool((np.ptp(boundary_sums, axis=0) > 0).any())
    model_data = ModelData(
        pure_model,
        arguments,
        values,
        weights,
        thetas[usable].astype(float),
        prior_log_density[usable],
        has_parameter_dependent_support,
        robust,
    )
    for site, is_nan in zip(layout.sites, np.isnan(boundary_sums).all(0), strict=True):
        if is_nan:
            raise model_data.make_nan_error(f"site '{site.name}'")
    if not (valid := np.isfinite(weights) & (weights >= 0)).all():
        index = int(np.argmin(valid))
        raise ModelError(
            f"The weight at {model_data.describe_row(index)} is {weights[index]}. Give "
            "handlers.scale finite, "
            "non-negative weights."
        )
    if robust and model_data.n < MIN_OBSERVATION_COUNT:
        raise ModelError(
            f"Sites {[s.name for s in layout.sites]} hold {model_data.n} observations, too few for a "
            f"majority of inliers. Supply at least {MIN_OBSERVATION_COUNT}, or use rho=False."
        )
    if layout.enumerated_latents:
        dependences = np.asarray(
            _detect_label_dependence(
                pure_model, as_default_float(np.linspace(-1, 1, model_data.d)), key
            )
        )
        if dependences.any():
            raise make_enumeration_error(layout.enumerated_latents[int(dependences.argmax())].name)
    return model_data
