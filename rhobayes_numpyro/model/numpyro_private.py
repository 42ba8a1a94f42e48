"""Every access to a private name of NumPyro. Each has a test, which a new release may break."""

import copy

import numpyro.distributions as dist
from numpyro.ops.provenance import track_deps_jaxpr

from ..numerics.arrays import Array


def get_own_mask(fn: dist.MaskedDistribution) -> Array | bool:
    """The argument of `fn`'s own call of `mask`, without those of its base."""
    return fn._mask


def get_validation_state(fn: dist.Distribution) -> dict[str, bool]:
    """The attribute that says whether `fn` validates its arguments, which its class may hold."""
    return {"_validate_args": fn._validate_args}


def disable_validation(fn: dist.Distribution) -> dist.Distribution:
    """A copy of `fn` whose `log_prob` does not check the support."""
    fn = copy.copy(fn)
    fn._validate_args = False
    if isinstance(fn, dist.TransformedDistribution):
        fn.base_dist = disable_validation(fn.base_dist)
    return fn


def is_stacked_by_scan(message: dict) -> bool:
    """Whether the message is the one that `scan` sends for a site after its last iteration."""
    return bool(message.get("_control_flow_done"))


def get_scan_index(site: dict) -> Array | None:
    """The iteration of a site inside `scan`, and else None."""
    return site["infer"].get("_scan_current_index")


def track_dependencies(jaxpr: object, sources: list[frozenset]) -> list[frozenset]:
    """For each output of `jaxpr`, the union of the `sources` of the inputs that it depends on."""
    return track_deps_jaxpr(jaxpr, sources)
