"""Check a traced model against the user's own, run eagerly with NumPyro's `log_prob`."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ..errors import ModelError
from ..numerics.compilation import get_full_precision, jit_program
from .density import log_density
from .graph import GraphExtractor, replay_graph
from .program import Model
from .tracing import HANDLER_LOCK, LatentSite, TracedModel, run_model

_TOLERANCE = 1e-3

# A refit runs the same operations on constants of its own, so one check serves it too.
_verified: weakref.WeakSet[TracedModel] = weakref.WeakSet()


def _get_terms(trace: dict, density: Callable) -> dict[str, Any]:
    """By site, its log-densities or its deterministic value; and likewise each site's scale."""
    terms = {
        name: density(site["fn"], site["value"]) if site["type"] == "sample" else site["value"]
        for name, site in trace.items()
    }
    return {"values": terms, "scales": {name: site.get("scale") for name, site in trace.items()}}


def compute_verification_terms(model: Model) -> tuple[dict, dict]:
    """The latent values of a generic point, and the terms there as the fit computes them."""
    trace = model.trace(model.get_generic_theta())
    latents = {k: v["value"] for k, v in trace.items() if not v.get("is_observed", True)}
    return latents, _get_terms(trace, log_density)


def _compute_numpyro_terms(model: Model, trace: dict) -> dict:
    """The terms of an eager trace, in one program: each eager operation would be compiled alone."""

    def compute_terms() -> dict:
        return _get_terms(trace, lambda fn, value: fn.log_prob(value))

    closed, shapes = jax.make_jaxpr(compute_terms, return_shape=True)()
    extractor = GraphExtractor()
    graph = extractor.extract(closed)
    evaluate = jit_program(lambda _, arrays: replay_graph(graph, arrays), optimization_level=0)
    leaves = jax.device_get(evaluate(model, extractor.get_arrays()))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _find_mismatch(found: dict, expected: dict) -> str | None:
    """Describe the first difference. An infinite term is ours by design outside a support."""
    if found["values"].keys() != expected["values"].keys():
        return f"has the sites {sorted(found['values'])}, then {sorted(expected['values'])}"
    for kind, terms in expected.items():
        for name, term in terms.items():
            a, b = (np.asarray(1 if v is None else v, float) for v in (found[kind][name], term))
            if a.shape != b.shape:
                return f"gives site '{name}' the shape {a.shape}, then {b.shape}"
            differs = np.isfinite(a) & np.isfinite(b) & ~np.isclose(a, b, _TOLERANCE, _TOLERANCE)
            if differs.any():
                i = int(differs.argmax())
                return f"gives site '{name}', index {i}, the term {a.flat[i]:.6g}, then {b.flat[i]:.6g}"
    return None


def verify_model(
    model: Model, call: Callable[[], object], verification_terms: tuple[dict, dict]
) -> None:
    """Raise unless `call`, the user's model, gives the terms of `verification_terms`."""
    traced, (latents, found) = model.program.traced, verification_terms
    if traced in _verified:
        return

    def choose(latent: LatentSite) -> jax.Array:
        if latent.name not in latents:
            return jnp.zeros(latent.shape)
        return latent.select(jax.device_put(latents[latent.name]))

    with (
        HANDLER_LOCK,
        numpyro.validation_enabled(False),
        jax.default_matmul_precision(get_full_precision()),
    ):
        expected = _compute_numpyro_terms(model, run_model(call, choose))
        # Compilation changes the rounding, which an ill-conditioned model amplifies. An eager
        # replay rounds as the user's model does.
        if _find_mismatch(found, expected):
            found = _compute_numpyro_terms(model, traced.replay(model.arrays, choose))
    if mismatch := _find_mismatch(found, expected):
        raise ModelError(
            f"On two runs with the same arguments and latent values, the model {mismatch}. Make it "
            "a function of those alone: draw random numbers outside it or with numpyro.sample, "
            "change no state in it, and do not branch on whether a value is traced."
        )
    _verified.add(traced)
