"""Closed forms of log ρ(p, q) = log ∫ √(p q), and a bounded Monte Carlo estimate for the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp
from numpyro.distributions.util import sum_rightmost

from ..contrast import clip_log_density
from ..model.density import get_support_bounds, log_density


def _compute_normal_log_affinity(p: dist.Distribution, q: dist.Distribution) -> jax.Array:
    variance = p.scale**2 + q.scale**2
    return (
        jnp.log1p(-((p.scale - q.scale) ** 2) / variance) / 2 - (p.loc - q.loc) ** 2 / variance / 4
    )


def _make_exponential_family(natural: Callable, log_partition: Callable) -> Callable:
    def log_affinity(p: dist.Distribution, q: dist.Distribution) -> jax.Array:
        a, b = natural(p), natural(q)
        middle = [(x + y) / 2 for x, y in zip(a, b, strict=True)]
        return log_partition(*middle) - (log_partition(*a) + log_partition(*b)) / 2

    return log_affinity


def _compute_multivariate_normal_log_affinity(
    p: dist.Distribution, q: dist.Distribution
) -> jax.Array:
    a, b, shift = p.covariance_matrix, q.covariance_matrix, (p.loc - q.loc)[..., None]
    volume = [jnp.linalg.slogdet(m)[1] for m in (a, b, (a + b) / 2)]
    distance = jnp.sum(shift * (jnp.linalg.inv((a + b) / 2) @ shift), (-2, -1))
    return (volume[0] + volume[1]) / 4 - volume[2] / 2 - distance / 8


def _compute_bernoulli_log_affinity(p: dist.Distribution, q: dist.Distribution) -> jax.Array:
    squared_distance = (p.probs**0.5 - q.probs**0.5) ** 2 + (
        (1 - p.probs) ** 0.5 - (1 - q.probs) ** 0.5
    ) ** 2
    return jnp.log1p(-jnp.minimum(squared_distance / 2, 1))


def _compute_categorical_log_affinity(p: dist.Distribution, q: dist.Distribution) -> jax.Array:
    shared = min(p.probs.shape[-1], q.probs.shape[-1])
    return logsumexp((jnp.log(p.probs[..., :shared]) + jnp.log(q.probs[..., :shared])) / 2, -1)


def _compute_uniform_log_affinity(p: dist.Distribution, q: dist.Distribution) -> jax.Array:
    overlap = jnp.maximum(jnp.minimum(p.high, q.high) - jnp.maximum(p.low, q.low), 0)
    return jnp.log(overlap) - (jnp.log(p.high - p.low) + jnp.log(q.high - q.low)) / 2


_CLOSED_FORMS: dict[tuple[type, ...], Callable] = {
    (dist.Normal,): _compute_normal_log_affinity,
    (dist.LogNormal,): _compute_normal_log_affinity,
    (dist.MultivariateNormal,): _compute_multivariate_normal_log_affinity,
    (dist.Poisson,): lambda p, q: -((p.rate**0.5 - q.rate**0.5) ** 2) / 2,
    (dist.BernoulliProbs, dist.BernoulliLogits): _compute_bernoulli_log_affinity,
    (dist.CategoricalProbs, dist.CategoricalLogits): _compute_categorical_log_affinity,
    (dist.Uniform,): _compute_uniform_log_affinity,
    (dist.Gamma, dist.Chi2, dist.Exponential): _make_exponential_family(
        lambda p: (getattr(p, "concentration", 1.0), p.rate),
        lambda a, b: gammaln(a) - a * jnp.log(b),
    ),
    (dist.Beta,): _make_exponential_family(
        lambda p: (p.concentration1, p.concentration0),
        lambda a, b: gammaln(a) + gammaln(b) - gammaln(a + b),
    ),
    (dist.Dirichlet,): _make_exponential_family(
        lambda p: (p.concentration,), lambda a: gammaln(a).sum(-1) - gammaln(a.sum(-1))
    ),
}


def compute_closed_h2(p: dist.Distribution, q: dist.Distribution) -> jax.Array | None:
    """h² for each element of the batch, or None if there is no closed form."""
    value = _compute_log_affinity(p, q)
    return None if value is None else jnp.maximum(-jnp.expm1(value), 0)


def _compute_log_affinity(p: dist.Distribution, q: dist.Distribution) -> jax.Array | None:
    shape = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    while isinstance(p, dist.ExpandedDistribution | dist.MaskedDistribution):
        p = p.base_dist
    while isinstance(q, dist.ExpandedDistribution | dist.MaskedDistribution):
        q = q.base_dist
    if isinstance(p, dist.Independent) and isinstance(q, dist.Independent):
        inner = _compute_log_affinity(p.base_dist, q.base_dist)
        value = None if inner is None else sum_rightmost(inner, p.reinterpreted_batch_ndims)
    else:
        forms = (f for kinds, f in _CLOSED_FORMS.items() if type(p) in kinds and type(q) in kinds)
        value = next((form(p, q) for form in forms), None)
    return None if value is None else jnp.broadcast_to(value, shape)


def _list_boundary_intervals(
    p: dist.Distribution, q: dist.Distribution, shape: tuple
) -> list[tuple[jax.Array, jax.Array]]:
    """The start and the width of each interval between an edge of p and its match in q."""
    intervals = []
    for a, b in zip(get_support_bounds(p), get_support_bounds(q), strict=False):
        start, width = jnp.broadcast_to(jnp.minimum(a, b), shape), jnp.abs(a - b)
        known = jnp.isfinite(width)
        intervals.append((jnp.where(known, start, 0), jnp.where(known, width, 0)))
    return intervals


def sample_h2(
    p: dist.Distribution,
    q: dist.Distribution,
    key: jax.Array,
    count: int,
    has_parameter_dependent_support: bool = False,
) -> jax.Array:
    """`count` unbiased, bounded estimates of h², by multiple importance sampling from p and q.

    If the support depends on θ, most of a small h² lies between its two edges, where neither has
    many draws. Those intervals are then sampled too, uniformly.
    """
    shape = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
    intervals, keys = (
        _list_boundary_intervals(p, q, shape) if has_parameter_dependent_support else [],
        jax.random.split(key, 3),
    )

    def compute_estimate(x: jax.Array) -> jax.Array:
        """(√p − √q)² / 2 over the sum of the proposals' densities."""
        a, b = clip_log_density(log_density(p, x)), clip_log_density(log_density(q, x))
        both = total = jnp.logaddexp(a, b)
        for start, width in intervals:
            inside = (x > start) & (x < start + width)
            total = jnp.logaddexp(total, jnp.where(inside, -jnp.log(width), -jnp.inf))
        return jnp.tanh((a - b) / 2) * jnp.tanh((a - b) / 4) / 2 * jnp.exp(both - total)

    own = (fn.expand(shape).sample(k, (count,)) for fn, k in zip((p, q), keys, strict=False))
    u = jax.random.uniform(keys[2], (count, *shape))
    between = [compute_estimate(start + width * u) * (width > 0) for start, width in intervals]
    return jnp.stack([*map(compute_estimate, own), *between]).sum(0)
