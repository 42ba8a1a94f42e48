"""Trace a model once, as stock NUTS does: its arguments stay as they are, and its latents are traced.

So NumPy arithmetic on the arguments keeps its precision. The trace holds everything that the model
computes, and no later evaluation calls the model.
"""

import hashlib
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from ..errors import ModelError
from ..numerics.arrays import Array
from ..numerics.compilation import get_full_precision
from .data import as_array, is_numeric
from .density import is_discrete
from .graph import Graph, GraphExtractor, latent_p, replay_graph
from .numpyro_private import get_scan_index, is_stacked_by_scan
from .template import Flattener, build_object

# NumPyro's handler stack and its validation flag are global, so one thread at a time may use them.
HANDLER_LOCK = threading.RLock()


class LatentSite(NamedTuple):
    """A latent site where it is drawn. Inside `scan`, `step` is the iteration, and else None."""

    name: str
    fn: dist.Distribution
    shape: tuple[int, ...]
    step: Any

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - len(self.fn.shape())]

    def select(self, values: Any) -> Any:
        """The part of a site's stacked `values` that belongs to this iteration."""
        return values if self.step is None else jnp.asarray(values)[self.step]


@dataclass(frozen=True)
class TracedModel:
    """A model's operations without its data. Two with one digest compute the same function."""

    digest: str
    graph: Graph = field(compare=False)
    choices: tuple = field(compare=False)
    sites: Any = field(compare=False)
    names: tuple[str, ...] = field(compare=False)

    def replay(
        self, arrays: tuple, choose: Callable[[LatentSite], Array | None]
    ) -> dict[str, dict]:
        """The sample and deterministic sites, with `choose(latent)` as the value of each latent.

        A sample site has the keys of a NumPyro trace: "name", "type", "value", "fn", "scale" and
        "is_observed". "rho" is its flag, and "is_reversed" says that a reversed scan stacked it.
        """

        def resolve(index: int, operands: list) -> Any:
            return choose(LatentSite(*build_object(self.choices[index], operands)))

        return build_object(self.sites, replay_graph(self.graph, arrays, resolve=resolve))


class BoundModel(NamedTuple):
    """A traced model with its constants. `call()` runs the user's model as it was traced.

    `is_staged` says that the model runs only on traced arguments, and so not eagerly.
    """

    traced: TracedModel
    arrays: tuple
    call: Callable[[], object]
    is_staged: bool = False


class _TracingMessenger(Messenger):
    """Supplies what a model needs from its sampler, and converts observations to arrays."""

    def __init__(self, unobserved_sites: Collection[str]) -> None:
        super().__init__()
        self._unobserved_sites, self._key_count, self._is_reversed = unobserved_sites, 0, False

    def process_message(self, msg: dict) -> None:
        kind = msg["type"]
        if kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"Plate '{msg['name']}' takes a subsample of {msg['args'][1]} from {msg['args'][0]}, "
                "but the supremum needs every observation at once. Remove subsample_size."
            )
        if kind in ("prng_key", "control_flow") and msg["kwargs"]["rng_key"] is None:
            # The keys are the same in every run, so a random `param` has one value.
            self._key_count += 1
            msg["kwargs"]["rng_key"] = jax.random.key(self._key_count, impl="threefry2x32")
        if kind == "control_flow":
            self._is_reversed = msg["args"][-1] is True
        if kind != "sample":
            return
        msg["is_reversed"] = self._is_reversed and is_stacked_by_scan(msg)
        if msg["name"] in self._unobserved_sites and not is_stacked_by_scan(msg):
            msg["value"], msg["is_observed"] = None, False
        elif msg["is_observed"]:
            msg["value"] = _convert_observations(msg["value"])


def _convert_observations(value: Any) -> Any:
    array = np.asarray(value) if isinstance(value, int | float | np.generic) else as_array(value)
    if isinstance(array, list | tuple):
        return jnp.asarray(array)
    if not is_numeric(array):
        raise TypeError(f"obs= must hold numbers; got {np.asarray(array, object).flat[0]!r}")
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        widest = np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
        return array.astype(float) if np.abs(array).max(initial=0) > widest else array
    return array


def run_model(
    call: Callable[[], object],
    choose: Callable[[LatentSite], Array | None],
    unobserved_sites: Collection[str] = (),
) -> dict[str, dict]:
    """Run the user's code, with the result of `TracedModel.replay`. `unobserved_sites` are latent."""

    def substitute(site: dict) -> Any:
        if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
            return None
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        step = get_scan_index(site)
        return choose(LatentSite(site["name"], site["fn"], shape, step))

    with (
        HANDLER_LOCK,
        jax.default_matmul_precision(get_full_precision()),
        np.errstate(over="ignore"),  # an overflow becomes inf, which the reader reports
        handlers.block(),
        handlers.trace() as trace,
        handlers.substitute(substitute_fn=substitute),
        _TracingMessenger(unobserved_sites),
    ):
        call()
    sites = {}
    for name, site in trace.items():
        if site["type"] == "deterministic":
            for key, value in _split_deterministic(name, site["value"]).items():
                sites[key] = {"name": key, "type": "deterministic", "value": value}
        elif site["type"] == "sample":
            keys = "name", "type", "value", "fn", "is_observed", "is_reversed"
            sites[name] = {key: site[key] for key in keys}
            sites[name] |= {"scale": as_array(site["scale"]), "rho": _get_flag(site)}
    return sites


def _split_deterministic(name: str, value: Any) -> dict[str, jax.Array]:
    """A dict of arrays becomes one site for each, named as `handlers.scope` would name it."""
    if not isinstance(value, Mapping):
        return {} if value is None else {name: jnp.asarray(as_array(value))}
    parts = (_split_deterministic(f"{name}/{key}", item) for key, item in value.items())
    return {key: array for part in parts for key, array in part.items()}


def _get_flag(site: dict) -> bool | None:
    flag = site["infer"].get("rho")
    if not isinstance(flag, bool | None):
        raise ModelError(f"Site '{site['name']}' has infer={{'rho': {flag!r}}}; use True or False.")
    return flag


def trace_model(call: Callable[[], object], unobserved_sites: Collection[str] = ()) -> BoundModel:
    """Trace `call`. The arrays of the result may still share memory with its arguments."""
    choices: list = []
    found: dict[str, Any] = {}

    def bind_latent(latent: LatentSite) -> jax.Array:
        operands: list = []
        choices.append(Flattener(operands, is_latent=True).flatten(tuple(latent)))
        dtype = jnp.result_type(int if is_discrete(latent.fn) else float)
        aval = jax.core.ShapedArray(latent.shape, dtype)
        return latent_p.bind(*operands, index=len(choices) - 1, aval=aval)

    def flatten_sites() -> list:
        leaves: list = []
        sites = run_model(call, bind_latent, unobserved_sites)
        for site in sites.values():
            if site["type"] == "sample":
                flattener = Flattener(leaves, is_latent=not site["is_observed"])
                site["fn"] = flattener.flatten(site["fn"], site["value"])
        found.update(sites=Flattener(leaves).flatten(sites), names=tuple(sites))
        return leaves

    extractor = GraphExtractor()
    with (
        HANDLER_LOCK,
        jax.default_matmul_precision(get_full_precision()),
        np.errstate(over="ignore"),
    ):
        with jax.default_prng_impl("threefry2x32"):
            graph = extractor.extract(jax.make_jaxpr(flatten_sites)())
        arrays = extractor.get_arrays()
    digest = hashlib.sha256(f"{extractor.digest}{choices}{found}".encode()).hexdigest()
    return BoundModel(TracedModel(digest, graph, tuple(choices), **found), arrays, call)
