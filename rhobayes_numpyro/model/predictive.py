"""Draws from a model's predictive distribution, given draws of its latent sites."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..errors import ModelError
from ..numerics.arrays import Array
from ..numerics.compilation import jit_program
from .binding import bind_model
from .data import Data, as_arguments
from .density import unwrap_distribution
from .layout import Latent, Observed, describe_sites, find_parents
from .program import draw_site_value
from .tracing import LatentSite, TracedModel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Predictor:
    """A traced model with its data. `fixed` names the observed sites that depend on no latent."""

    arrays: tuple
    traced: TracedModel = field(metadata={"static": True})
    sites: tuple[Latent | Observed, ...] = field(metadata={"static": True})
    fixed: frozenset[str] = field(metadata={"static": True})
    mesh = None


@functools.lru_cache(maxsize=64)
def _find_roles(traced: TracedModel, shapes: tuple) -> tuple[tuple, frozenset[str]]:
    sites = describe_sites(traced, shapes)
    parents, _ = find_parents(traced, shapes, [s for s in sites if isinstance(s, Latent)])
    observed = (s for s in sites if isinstance(s, Observed))
    return sites, frozenset(s.name for s in observed if not parents[s.name])


def read_predictor(model: Callable, data: Data) -> Predictor:
    """Trace `model`. Its observed sites keep their values downstream, as in a fit."""
    arguments = as_arguments(model, data)
    binding = bind_model(model, arguments)
    names = set(binding.traced.names)
    # `obs_mask` reports its site as a deterministic one, which has to hold draws and not the data.
    if unobserved_sites := {f"{n}_observed" for n in names if f"{n}_unobserved" in names}:
        binding = bind_model(model, arguments, unobserved_sites)
    shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in binding.arrays)
    return Predictor(binding.arrays, binding.traced, *_find_roles(binding.traced, shapes))


def _draw_sites(predictor: Predictor, values: dict, key: jax.Array) -> dict[str, jax.Array]:
    def choose(latent: LatentSite) -> Array | None:
        is_given = latent.name in values
        return latent.select(values[latent.name]) if is_given else draw_site_value(latent, key)

    result = {}
    for name, site in predictor.traced.replay(predictor.arrays, choose).items():
        if not site.get("is_observed") or name in predictor.fixed:
            result[name] = jnp.asarray(site["value"])
        elif not isinstance(unwrap_distribution(site["fn"]), dist.Unit):
            result[name] = draw_site_value(
                LatentSite(name, site["fn"], site["fn"].shape(), None), key
            )
    return {name: value for name, value in result.items() if name not in values and value.size}


@jit_program
def _draw_all(predictor: Predictor, draws: dict, key: jax.Array) -> dict[str, jax.Array]:
    keys = jax.random.split(key, len(next(iter(draws.values()))))
    return jax.lax.map(lambda pair: _draw_sites(predictor, *pair), (draws, keys))


def draw_predictive(
    predictor: Predictor, draws: Mapping[str, np.ndarray], key: np.ndarray
) -> dict[str, np.ndarray]:
    """For each of the `draws`, the value of every site that it lacks, in the model's order."""
    try:
        found = jax.device_get(_draw_all(predictor, dict(draws), key))
    except (NotImplementedError, ImportError) as error:
        names = [s.name for s in predictor.sites if not s.can_sample and s.name not in draws]
        raise ModelError(
            f"Sites {names} have no working sample method, which a prediction needs. Implement it, "
            "or score the fit with held_out, which needs only log_prob."
        ) from error
    return {name: found[name] for name in predictor.traced.names if name in found}


def count_values(predictor: Predictor) -> int:
    """The number of values in one draw of all the sample sites."""
    return sum(
        math.prod(site.shape + (site.event_shape if isinstance(site, Observed) else ()))
        for site in predictor.sites
    )
