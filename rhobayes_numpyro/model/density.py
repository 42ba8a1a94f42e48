"""Pointwise log-densities that are right outside the support, with validation on or off."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlogy
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ComposeTransform
from numpyro.distributions.util import sum_rightmost

from .numpyro_private import disable_validation, get_own_mask

WRAPPERS = (dist.MaskedDistribution, dist.ExpandedDistribution, dist.Independent)


def unwrap_distribution(fn: dist.Distribution) -> Any:
    """The distribution inside any masks, plates and `to_event` calls."""
    return unwrap_distribution(fn.base_dist) if isinstance(fn, WRAPPERS) else fn


def is_discrete(fn: dist.Distribution) -> bool:
    support = _get_support(unwrap_distribution(fn))
    return support is not None and support.is_discrete


def can_sample(fn: dist.Distribution) -> bool:
    """Whether `fn.sample` runs, and gives values that `fn.log_prob` takes."""
    fn = unwrap_distribution(fn)
    if isinstance(fn, dist.Unit | dist.IntervalCensoredDistribution):
        return False
    try:
        jax.eval_shape(lambda: fn.sample(jax.random.key(0)))
    except Exception:  # not implemented, or in need of an optional package or of concrete values
        return False
    return True


def get_poles(fn: dist.Distribution) -> dict[float, Any]:
    """The ends of the support at which the density is infinite if a shape is under 1, with that shape."""
    fn = unwrap_distribution(fn)
    if isinstance(fn, dist.LeftCensoredDistribution | dist.RightCensoredDistribution):
        return {
            end: jnp.where(fn.censored, 1, shape) for end, shape in get_poles(fn.base_dist).items()
        }
    if isinstance(fn, dist.Beta | dist.Kumaraswamy):
        return {0.0: fn.concentration1, 1.0: fn.concentration0}
    return {0.0: fn.concentration} if isinstance(fn, dist.Gamma | dist.Weibull) else {}


def get_mask(fn: dist.Distribution) -> Any:
    """Which values of the wrapped distribution count, shaped like its batch."""
    if not isinstance(fn, WRAPPERS):
        return True
    if not isinstance(fn, dist.MaskedDistribution):
        return get_mask(fn.base_dist)
    own, rank = get_own_mask(fn), fn.event_dim - unwrap_distribution(fn).event_dim
    return get_mask(fn.base_dist) & (own if isinstance(own, bool) else own[..., *(None,) * rank])


def _get_support(fn: dist.Distribution) -> Any:
    return None if constraints.is_dependent(fn.support) else fn.support


def _inherits_support(fn: dist.Distribution) -> bool:
    """A shifted Exponential reports a real support; only its base knows better."""
    generic = dist.TransformedDistribution
    return isinstance(fn, generic) and type(fn).support is generic.support and not fn.event_shape


def _classify_value(fn: dist.Distribution, value: jax.Array) -> tuple[Any, Any, jax.Array]:
    """Is `value` in the closed support, is it in the open one, and a value that is inside."""
    support = _get_support(fn)
    if support is None or support is constraints.real:
        return True, True, value
    in_interior = support(value)
    in_closure = (
        value >= support.lower_bound
        if isinstance(support, constraints.greater_than)
        else in_interior
    )
    return in_closure, in_interior, jnp.asarray(support.feasible_like(value))


def _compute_poisson_log_prob(rate: Any, count: jax.Array) -> jax.Array:
    """The saddle-point form (Loader 2000). The usual one is all rounding error at counts of 1e5."""
    y = count.astype(float)
    unit = jnp.maximum(y, 1)
    stirling = jnp.log(2 * jnp.pi * unit) / 2 + (1 - 1 / (30 * unit**2)) / (12 * unit)
    log_mode = jnp.where(y < 50, xlogy(y, unit) - y - gammaln(y + 1), -stirling)
    return log_mode + jnp.where(
        y > 0, y * (jnp.log(jnp.where(y > 0, rate, 1) / unit) - (rate / unit - 1)), -rate
    )


def close_intervals(fn: dist.Distribution, value: jax.Array) -> tuple[Any, jax.Array]:
    """An interval-censored distribution with flags for its infinite bounds, and finite `value`."""
    lower, upper, fn = value[..., 0], value[..., 1], copy.copy(fn)
    is_left, is_right = jnp.isneginf(lower), jnp.isposinf(upper)
    is_flagged = fn.left_censored | fn.right_censored
    fn.left_censored = jnp.where(is_flagged, fn.left_censored, is_left & ~is_right)
    fn.right_censored = jnp.where(is_flagged, fn.right_censored, is_right & ~is_left)
    lower = jnp.where(fn.left_censored & ~fn.right_censored, upper, lower)
    upper = jnp.where(fn.right_censored & ~fn.left_censored, lower, upper)
    return fn, jnp.stack([lower, upper], -1)


def log_density(fn: dist.Distribution, value: Any) -> jax.Array:
    """`fn.log_prob(value)`, but −inf outside the closed support, and with finite gradients there.

    It is −inf on a pole too.
    """
    value = jnp.asarray(value)
    if isinstance(fn, dist.MaskedDistribution):
        counted = jnp.reshape(get_own_mask(fn), jnp.shape(get_own_mask(fn)) + (1,) * fn.event_dim)
        value = jnp.where(counted | (value == value), value, jnp.zeros_like(value))
        return jnp.where(get_own_mask(fn), log_density(fn.base_dist, value), 0.0)
    if isinstance(fn, dist.ExpandedDistribution):
        inner = log_density(fn.base_dist, value)
        return jnp.broadcast_to(inner, jnp.broadcast_shapes(inner.shape, fn.batch_shape))
    if isinstance(fn, dist.Independent):
        return sum_rightmost(log_density(fn.base_dist, value), fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.Unit):
        return fn.log_prob(value)
    if isinstance(fn, dist.IntervalCensoredDistribution):
        fn, value = close_intervals(disable_validation(fn), value.astype(float))
        return fn.log_prob(value)
    if type(fn) is dist.MixtureGeneral:
        parts = jnp.broadcast_arrays(*(log_density(c, value) for c in fn.component_distributions))
        terms = jax.nn.log_softmax(fn.mixing_distribution.logits) + jnp.stack(parts, -1)
        return jax.nn.logsumexp(jnp.where(jnp.isneginf(terms), -jnp.inf, terms), -1)

    if value.dtype == bool or not is_discrete(fn):
        value = value.astype(float)
    in_closure, in_interior, feasible_value = _classify_value(fn, value)
    for end, shape in get_poles(fn).items():  # or a few exact zeros would pin the shape under 1
        in_closure = in_closure & ((value != end) | (shape == 1))
    if _inherits_support(fn):
        transform = ComposeTransform(fn.transforms)
        in_base, _, base_inside = _classify_value(
            fn.base_dist, transform.inv(jnp.where(in_closure, value, feasible_value))
        )
        in_closure, feasible_value = in_closure & in_base, transform(base_inside)
    keep = jnp.reshape(in_closure, jnp.shape(in_closure) + (1,) * fn.event_dim)
    value = jnp.where(keep, value, jax.lax.stop_gradient(feasible_value).astype(value.dtype))
    if isinstance(fn, dist.CategoricalLogits | dist.CategoricalProbs):
        value = value.astype(int)
    result = (
        _compute_poisson_log_prob(fn.rate, value)
        if type(fn) is dist.Poisson
        else disable_validation(fn).log_prob(value)
    )
    return jnp.where(in_closure & (in_interior | (result == result)), result, -jnp.inf)


def get_support_bounds(fn: dist.Distribution) -> list[Any]:
    """The ends of a continuous support, which may be infinite."""
    fn = unwrap_distribution(fn)
    if isinstance(fn, dist.MixtureGeneral):
        return [bound for part in fn.component_distributions for bound in get_support_bounds(part)]
    if _inherits_support(fn):
        return [
            ComposeTransform(fn.transforms)(bound) for bound in get_support_bounds(fn.base_dist)
        ]
    support = None if is_discrete(fn) or fn.event_shape else _get_support(fn)
    return [
        getattr(support, end) for end in ("lower_bound", "upper_bound") if hasattr(support, end)
    ]
