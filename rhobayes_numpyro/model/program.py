"""A NumPyro model as pure functions of a flat, unconstrained parameter vector θ."""

import functools
import hashlib
import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.sharding import Mesh
from numpyro.distributions.transforms import biject_to
from numpyro.distributions.util import sum_rightmost

from ..errors import ModelError
from ..numerics.arrays import Array
from ..numerics.compilation import jit_program
from .density import log_density, unwrap_distribution
from .graph import hash_array
from .layout import Latent, Layout, make_placeholder
from .tracing import LatentSite, TracedModel


@dataclass(frozen=True)
class ModelProgram:
    """The part of a model that is compiled in. Equal programs compute the same function."""

    traced: TracedModel
    site_names: tuple[str, ...]
    layout: Layout = field(compare=False)
    mesh: Mesh | None = None


def fold_in_site(key: jax.Array, latent: LatentSite) -> jax.Array:
    """A key of its own for each site and each iteration."""
    key = jax.random.fold_in(key, np.uint32(zlib.crc32(latent.name.encode())))
    return key if latent.step is None else jax.random.fold_in(key, latent.step)


def draw_site_value(latent: LatentSite, key: jax.Array) -> jax.Array:
    return latent.fn.sample(fold_in_site(key, latent), latent.sample_shape)


def _get_level(fn: dist.Distribution, index: jax.Array) -> jax.Array:
    return unwrap_distribution(fn).enumerate_support(False).ravel()[jnp.asarray(index).astype(int)]


class FlatPriors(NamedTuple):
    """What stands in for the priors of `Layout.improper`.

    `unused` marks, by site, the masked entries that no term reads. They get a standard Normal prior
    on θ, which changes nothing else. `imputed` marks the observations whose value is such a latent.
    Their densities are part of the prior.
    """

    unused: dict[str, Array]
    imputed: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """A program with its data. `uses_safe_derivatives` selects derivatives that survive an overflow."""

    arrays: tuple
    program: ModelProgram = field(metadata={"static": True})
    uses_safe_derivatives: bool = field(default=False, metadata={"static": True})
    flat_priors: FlatPriors | None = None

    @property
    def layout(self) -> Layout:
        return self.program.layout

    @property
    def mesh(self) -> Mesh | None:
        return self.program.mesh

    def compute_fingerprint(self) -> np.ndarray:
        """A hash of the program and its data, as an array that can travel through `jit`."""
        arrays = self.arrays if self.mesh is None else _gather_arrays(self)
        parts = [self.program.traced.digest, *map(hash_array, arrays)]
        return np.frombuffer(hashlib.sha256(str(parts).encode()).digest(), np.uint32)

    def run(
        self,
        choose: Callable[[LatentSite], Array | None],
        key: jax.Array | None = None,
        labels: dict | None = None,
    ) -> dict:
        """A trace. `labels` fix discrete sites by the index of their value; `choose` gives the rest.

        Where it gives None, the site is drawn with `key`.
        """

        def choose_value(latent: LatentSite) -> Array | None:
            if labels and latent.name in labels:
                index = labels[latent.name]
                return _get_level(latent.fn, latent.select(index) if jnp.ndim(index) else index)
            value = choose(latent)
            if value is not None:
                return value
            assert key is not None
            return draw_site_value(latent, key)

        return self.program.traced.replay(self.arrays, choose_value)

    def get_generic_theta(self) -> jax.Array:
        """A fixed θ with no special value or symmetry."""
        theta = np.random.default_rng(0).uniform(-1, 1, self.layout.dimension)
        return jnp.asarray(theta > 0 if self.layout.has_finite_state_space else theta, float)

    def split(self, theta: Array) -> dict[str, Array]:
        """θ by site, unconstrained; a discrete parameter is the index of its value."""
        parts, start = {}, 0
        for p in self.layout.parameters:
            size = math.prod(p.unconstrained_shape)
            parts[p.name] = theta[start : start + size].reshape(p.unconstrained_shape)
            start += size
        return parts

    def join(self, parts: Mapping[str, Array], source: str) -> jax.Array:
        """The inverse of `split`. `source` names `parts` in an error."""
        expected = {p.name: p.unconstrained_shape for p in self.layout.parameters}
        found = {k: jnp.shape(v) for k, v in parts.items()} if isinstance(parts, Mapping) else {}
        if not expected.items() <= found.items():
            raise ModelError(
                f"Expected a dict of unconstrained values with the shapes {expected} in {source}; "
                f"got {found}."
            )
        return jnp.concatenate([jnp.ravel(parts[name]) for name in expected]).astype(float)

    def trace(
        self, theta: jax.Array, key: jax.Array | None = None, labels: dict | None = None
    ) -> dict:
        """Run the model at θ. With a key, the latents that are not in θ are drawn."""
        unconstrained = self.split(theta)

        def choose(latent: LatentSite) -> Array | None:
            if latent.name not in unconstrained:
                return make_placeholder(latent) if key is None else None
            value = latent.select(unconstrained[latent.name])
            if self.layout.has_finite_state_space:
                return _get_level(latent.fn, value)
            return biject_to(latent.fn.support)(value)

        return self.run(choose, key, labels)

    def constrain(self, theta: jax.Array) -> dict[str, jax.Array]:
        trace = self.trace(theta)
        return {p.name: trace[p.name]["value"] for p in self.layout.parameters}

    def unconstrain(self, trace: dict) -> jax.Array:
        """θ from a trace."""

        def unconstrain_site(p: Latent) -> jax.Array:
            site = trace[p.name]
            if not p.is_discrete:
                return biject_to(site["fn"].support).inv(site["value"])
            levels = _get_level(site["fn"], jnp.arange(p.level_count))
            return jnp.argmax(site["value"][..., None] == levels, -1)

        return jnp.concatenate(
            [jnp.ravel(unconstrain_site(p)).astype(float) for p in self.layout.parameters]
        )

    def trace_values(self, values: dict[str, Array], labels: dict | None = None) -> dict:
        """Run the model at constrained values, with no round trip through θ to blur an edge."""

        def choose(latent: LatentSite) -> Array | None:
            is_given = latent.name in values
            return latent.select(values[latent.name]) if is_given else make_placeholder(latent)

        return self.run(choose, labels=labels)

    def compute_latent_log_density(self, site: dict, unconstrained: jax.Array) -> jax.Array:
        """The log-density of one parameter's part of θ."""
        fn, value = site["fn"], site["value"]
        total = _sum_scaled(site, fn.log_prob(value))
        if self.layout.has_finite_state_space:
            return total
        transform = biject_to(unwrap_distribution(fn).support)
        jacobian = transform.log_abs_det_jacobian(unconstrained, value)
        if self.flat_priors and site["name"] in self.flat_priors.unused:
            normal = sum_rightmost(
                jax.scipy.stats.norm.logpdf(unconstrained), unwrap_distribution(fn).event_dim
            )
            jacobian = sum_rightmost(jacobian, jnp.ndim(jacobian) - jnp.ndim(normal))
            jacobian = jnp.where(self.flat_priors.unused[site["name"]], normal, jacobian)
        return total + jnp.sum(jacobian)

    def compute_ordinary_log_density(self, trace: dict, l: jax.Array) -> Any:
        """The log-density of the observed terms that belong to the prior."""
        total: Any = sum(
            _sum_scaled(site, log_density(site["fn"], site["value"]))
            for site in (trace[s.name] for s in self.layout.ordinary_sites)
        )
        for site, site_slice in self.layout.slices if self.flat_priors else ():
            assert self.flat_priors
            imputed = jnp.where(self.flat_priors.imputed[site_slice], l[site_slice], 0)
            total += _sum_scaled(trace[site.name], imputed.reshape(site.shape))
        return total

    def compute_joint_log_density(self, trace: dict) -> Any:
        """The joint log-density of each observation and its labels."""
        names = self.layout.marginalized_sites + tuple(
            p.name for p in self.layout.enumerated_latents
        )
        return sum(log_density(trace[name]["fn"], trace[name]["value"]) for name in names)

    def compute_pointwise(self, retrace: Callable[..., dict], trace: dict) -> jax.Array:
        """The flat log-densities l_i. `retrace(labels=...)` reruns the model behind `trace`."""
        layout, parts = self.layout, []
        for site in layout.sites:
            if site.name not in layout.marginalized_sites:
                parts.append(log_density(trace[site.name]["fn"], trace[site.name]["value"]))
                continue
            table = np.array(
                list(itertools.product(*(range(p.level_count) for p in layout.enumerated_latents)))
            )
            labels = {
                p.name: column for p, column in zip(layout.enumerated_latents, table.T, strict=True)
            }
            joint = jax.vmap(lambda one: self.compute_joint_log_density(retrace(labels=one)))(
                labels
            )
            parts.append(jax.nn.logsumexp(joint, 0))
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    def compute_pointwise_at(self, values: dict[str, Array]) -> jax.Array:
        return self.compute_pointwise(
            functools.partial(self.trace_values, values), self.trace_values(values)
        )

    def _evaluate(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        trace = self.trace(theta)
        log_prior: Any = sum(
            self.compute_latent_log_density(trace[k], v) for k, v in self.split(theta).items()
        )
        l = self.compute_pointwise(functools.partial(self.trace, theta), trace)
        return log_prior + self.compute_ordinary_log_density(trace, l), l

    def evaluate(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log-prior of θ, ordinary sites included, and the log-densities l_i."""
        if self.uses_safe_derivatives:
            return with_safe_derivatives(Model._evaluate, self, theta)
        return self._evaluate(theta)


@jit_program
def _gather_arrays(model: Model) -> tuple:
    return model.arrays


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_safe_derivatives(function: Callable, model: Model, x: jax.Array) -> Any:
    """`function(model, x)`, whose derivatives in the vector x are 0 wherever they are not finite.

    One row that overflows inside the user's code makes the whole reverse-mode gradient NaN,
    whatever its weight. In forward mode the NaN stays in its own row, where it can be dropped.
    """
    return function(model, x)


@with_safe_derivatives.defjvp
def _compute_safe_jvp(function: Callable, primals: tuple, tangents: tuple) -> tuple:
    model, x = primals
    jacobian, values = jax.jacfwd(lambda x: (function(model, x),) * 2, has_aux=True)(x)
    return values, jax.tree.map(
        lambda s: jnp.where(jnp.isfinite(s), s, 0.0) @ tangents[1], jacobian
    )


def _sum_scaled(site: dict, terms: jax.Array) -> jax.Array:
    return jnp.sum(terms if site["scale"] is None else site["scale"] * terms)


def get_site_values(model: Model, theta: jax.Array, key: jax.Array | None) -> dict[str, jax.Array]:
    """Every latent and deterministic site at θ."""
    return {
        name: jnp.asarray(site["value"])
        for name, site in model.trace(theta, key).items()
        if name not in model.layout.unreported_sites
        and (
            site["type"] == "deterministic"
            or (site["type"] == "sample" and not site["is_observed"])
        )
    }
