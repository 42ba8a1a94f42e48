"""Latents without a density of their own: `ImproperUniform`, and entries that a mask hides.

Such a prior is flat. Ψ is bounded, so another term has to make it proper: a factor, a site with
`rho=False`, or an observed site that holds the latent among its values, as in imputation.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.compilation import jit_program
from .density import get_mask, unwrap_distribution
from .layout import make_improper_error
from .program import FlatPriors, Model

_PROBE_DISTANCE = (
    1e6  # an unconstrained distance at which a proper prior has fallen by at least `_MIN_DROP`
)
_MIN_DROP = 5.0
_MAX_PROBES = 64  # elements of one site that are moved alone


@jit_program
def _classify_entries(model: Model) -> tuple[FlatPriors, dict[str, jax.Array]]:
    """The flat priors, and by site the entries whose prior is flat."""
    layout, values = model.layout, model.constrain(model.get_generic_theta())
    trace = model.trace_values(values)

    def sum_densities(moved: dict) -> jax.Array:
        trace = model.trace_values(values | moved)
        l = model.compute_pointwise_at(values | moved)
        priors = sum(trace[name]["fn"].log_prob(trace[name]["value"]).sum() for name in values)
        return priors + model.compute_ordinary_log_density(trace, l) + l.sum()

    gradients = jax.grad(sum_densities)({p.name: values[p.name] for p in layout.improper})
    unused, flat, nan_values = {}, {}, dict(values)
    for p in layout.improper:
        fn = trace[p.name]["fn"]
        event_dim = unwrap_distribution(fn).event_dim
        batch = p.shape[: len(p.shape) - event_dim]
        is_masked = ~jnp.broadcast_to(get_mask(fn), batch)
        unused[p.name] = is_masked & (gradients[p.name] == 0).reshape(*batch, -1).all(-1)
        flat[p.name] = (is_masked | p.is_improper_uniform) & ~unused[p.name]
        marked = flat[p.name].reshape(batch + (1,) * event_dim)
        nan_values[p.name] = jnp.where(marked, jnp.nan, values[p.name])
    changed, rows = model.trace_values(nan_values), []
    for site in layout.sites:
        imputed = jnp.isnan(changed[site.name]["value"]) & ~jnp.isnan(trace[site.name]["value"])
        imputed = jnp.broadcast_to(imputed, site.shape + site.event_shape)
        rows.append(imputed.reshape(site.size, math.prod(site.event_shape)).any(-1))
    return FlatPriors(unused, jnp.concatenate(rows)), flat


def _probe_prior(model: Model, directions: jax.Array, name: str) -> jax.Array:
    """The change in the terms that act as a site's prior, over four distances in each direction."""

    def compute_prior(theta: jax.Array) -> jax.Array:
        trace, l = model.trace(theta), model.evaluate(theta)[1]
        own = model.compute_latent_log_density(trace[name], model.split(theta)[name])
        return own + model.compute_ordinary_log_density(trace, l)

    start, distances = (
        model.get_generic_theta(),
        jnp.array([0, _PROBE_DISTANCE, -_PROBE_DISTANCE, 2 * math.pi, 1]),
    )
    points = start + distances[:, None, None] * directions
    priors = jax.lax.map(compute_prior, points.reshape(-1, len(start))).reshape(5, -1)
    return priors[1:] - priors[0]


_probe = jit_program(_probe_prior, static=("name",), optimization_level=0)


def resolve_flat_priors(model: Model, robust: bool) -> Model:
    """Fill in `model.flat_priors`. With `robust`, refuse those that only Ψ would constrain."""
    layout = model.layout
    if not layout.improper:
        return model
    flat_priors, flat = _classify_entries(model)
    model = dataclasses.replace(model, flat_priors=flat_priors)
    positions = model.split(np.arange(layout.dimension))
    for p in layout.improper if robust else ():
        indices = positions[p.name][np.asarray(flat[p.name])].ravel()
        if not indices.size or p.name not in layout.rho_ancestors:
            continue
        probed = indices[:: len(indices) // _MAX_PROBES + 1]
        directions = np.zeros((len(probed) + 1, layout.dimension))
        directions[np.arange(len(probed)), probed] = directions[-1, indices] = 1
        up, down, period_change, step = np.asarray(_probe(model, directions, name=p.name))
        is_periodic = (np.abs(period_change) < 1e-2 * np.abs(step).max()).all()
        if not is_periodic and ((up > -_MIN_DROP) | (down > -_MIN_DROP)).any():
            raise make_improper_error(p.name)
    return model
