"""Integrals and sums over the values of two scalar distributions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import integrate

from ..model.density import (
    can_sample,
    get_support_bounds,
    is_discrete,
    log_density,
    unwrap_distribution,
)

_MAX_TERMS = 2e7
_KNOT_QUANTILES = [0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1]


class QuadratureResult(NamedTuple):
    """`missed` holds the mass of p and of q that the nodes did not reach, as next to a pole."""

    value: np.ndarray
    error: np.ndarray
    missed: np.ndarray


def _list_components(fn: dist.Distribution) -> Iterator[Any]:
    """A distribution and its components, whose mass its own draws may miss."""
    yield (fn := unwrap_distribution(fn))
    if isinstance(fn, dist.MixtureGeneral):
        yield from fn.component_distributions
    elif isinstance(fn, dist.discrete.ZeroInflatedProbs):
        yield fn.base_dist


def _list_knots(fn: dist.Distribution, shape: tuple) -> Iterator[np.ndarray]:
    for part in filter(can_sample, _list_components(fn)):
        draws = part.expand(shape).sample(jax.random.key(0), (400,))
        yield from np.quantile(np.asarray(draws, float), _KNOT_QUANTILES, axis=0)
    if isinstance(mixture := unwrap_distribution(fn), dist.MixtureSameFamily):
        draws = mixture.component_distribution.sample(jax.random.key(0), (400,))
        for level in np.quantile(np.asarray(draws, float), [0, 0.5, 1], axis=0):
            yield from np.moveaxis(level, -1, 0)


def _sum_terms(f: Callable, knots: list, shape: tuple) -> tuple[np.ndarray, np.ndarray] | None:
    if not knots:
        return None
    low, high = int(min(map(np.min, knots))), int(max(map(np.max, knots)))
    margin = 5 * (high - low) + 50
    if (high - low + 2 * margin) * np.prod(shape) > _MAX_TERMS:
        return None
    terms = f(np.arange(low - margin, high + margin + 1).reshape(-1, *[1] * len(shape)))
    return terms.sum(0), margin * np.abs(terms[[0, -1]]).sum(0)


def _integrate_tanh_sinh(f: Callable, knots: list, shape: tuple) -> tuple[np.ndarray, np.ndarray]:
    ends = np.sort([np.broadcast_to(k, shape) for k in (-np.inf, 0.0, np.inf, *knots)], 0)

    def evaluate_pieces(x: np.ndarray) -> np.ndarray:
        return f(x) if x.ndim == ends.ndim else np.moveaxis(f(np.moveaxis(x, -1, 0)), 0, -1)

    result = integrate.tanhsinh(
        evaluate_pieces,
        ends[:-1],
        ends[1:],
        atol=1e-12,
        minlevel=5,
        maxlevel=7,
        preserve_shape=True,
    )
    middles = f(np.nan_to_num((ends[:-1] + ends[1:]) / 2, posinf=1e30, neginf=-1e30))
    infinite = (np.isposinf(middles) & (ends[1:] > ends[:-1])).any(0)
    for side in (-1, 1):  # a tail that falls no faster than 1/x
        near, far = (abs(x) * f(np.full(shape, x)) for x in (side * 1e40, side * 1e80))
        infinite |= (near > 0) & (far > near / 2)
    total = np.nan_to_num(result.integral).sum(0)
    return np.where(infinite, np.inf, total), np.nan_to_num(result.error).sum(0) * ~infinite


def integrate_pair(
    p: dist.Distribution, q: dist.Distribution, integrand: Callable
) -> QuadratureResult | None:
    """∫ integrand(log p, log q). None if only Monte Carlo will do."""
    if p.event_shape:
        return None
    shape = np.broadcast_shapes(p.batch_shape, q.batch_shape)
    knots = [k for fn in (p, q) for k in _list_knots(fn, shape)]
    if not is_discrete(p):
        knots += [
            *(fn.loc for fn in (p, q) if hasattr(fn, "loc")),
            *get_support_bounds(p),
            *get_support_bounds(q),
        ]

    def integrate(g: Callable) -> Any:
        def evaluate_integrand(x: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                return g(np.asarray(log_density(p, x)), np.asarray(log_density(q, x)))

        return (_sum_terms if is_discrete(p) else _integrate_tanh_sinh)(
            evaluate_integrand, knots, shape
        )

    if (found := integrate(integrand)) is None:
        return None
    uncovered_mass = 1 - np.array([integrate(lambda *l, i=i: np.exp(l[i]))[0] for i in (0, 1)])
    # A mass under 1e-6 is float32's rounding.
    return QuadratureResult(found[0], found[1], np.where(uncovered_mass > 1e-6, uncovered_mass, 0))
