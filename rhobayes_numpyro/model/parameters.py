"""The parameters of each observation's distribution, as arrays by name."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from ..numerics.arrays import Array, Index
from .density import unwrap_distribution
from .layout import Observed
from .program import Model

CENSORING = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_ZERO_GATES = (dist.HurdleProbs, dist.ZeroInflatedProbs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiteParameters:
    """`arrays` have an axis of observations, of length 1 if they share a value, then any event axis.

    `distribution` is the class inside any `wrappers` that censor it or give it a gate at zero.
    """

    arrays: dict[str, Array]
    distribution: type = field(metadata={"static": True})
    wrappers: tuple[type, ...] = field(metadata={"static": True})

    def take_rows(self, rows: Index) -> "SiteParameters":
        """These observations, when the arrays have a leading axis of θ."""
        arrays = {k: v[:, rows] if v.shape[1] > 1 else v for k, v in self.arrays.items()}
        return SiteParameters(arrays, self.distribution, self.wrappers)


def _collect_arrays(fn: dist.Distribution, site: Observed, event_dim: int) -> dict[str, jax.Array]:
    arrays = {}
    constraints: dict[str, Any] = {}
    for kind in type(fn).__mro__[::-1]:
        constraints |= own if isinstance(own := vars(kind).get("arg_constraints"), dict) else {}
    for name, value in vars(fn).items():
        if (
            name.startswith("_")
            or not hasattr(value, "dtype")
            and not isinstance(value, int | float)
        ):
            continue
        constraint = constraints.get(name, dist.constraints.real)
        own_dim = 0 if dist.constraints.is_dependent(constraint) else constraint.event_dim
        shape = jnp.shape(value)
        split = max(len(shape) - event_dim - own_dim, 0)
        batch, event = shape[:split], (math.prod(shape[split:]),) * (split < len(shape))
        if math.prod(batch) == 1:
            arrays[name] = jnp.reshape(value, (1, *event))
        elif len(batch) <= len(site.shape) and all(
            a in (1, b) for a, b in zip(batch[::-1], site.shape[::-1], strict=False)
        ):
            arrays[name] = jnp.broadcast_to(value, site.shape + shape[split:]).reshape(-1, *event)
    return arrays


def _extract_site(fn: dist.Distribution, site: Observed) -> SiteParameters:
    fn, wrappers = unwrap_distribution(fn), []
    event_dim = len(site.event_shape) - fn.event_dim
    arrays = {} if site.is_factor else _collect_arrays(fn, site, event_dim)
    while isinstance(fn, CENSORING + _ZERO_GATES):
        wrappers.append(type(fn))
        fn = unwrap_distribution(fn.base_dist)
        arrays |= _collect_arrays(fn, site, event_dim)
    if hasattr(fn, "base_dist"):
        arrays = _collect_arrays(unwrap_distribution(fn.base_dist), site, event_dim) | arrays
    return SiteParameters(arrays, type(fn), tuple(wrappers))


def extract_parameters(model: Model, theta: jax.Array) -> list[SiteParameters]:
    """One entry for each site that takes part."""
    trace = model.trace(theta)
    return [
        SiteParameters({}, object, ())
        if site.name in model.layout.marginalized_sites
        else _extract_site(trace[site.name]["fn"], site)
        for site in model.layout.sites
    ]
