"""The distribution of what is recorded when an observation can be censored.

NumPyro's censored distributions score given indicators, and their draws are not censored. A
Hellinger distance needs the record: a value short of the row's limit, or an atom at that limit.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..model.density import log_density, unwrap_distribution
from ..numerics.survival import estimate_censoring_survival

_SIGNS = {dist.RightCensoredDistribution: 1, dist.LeftCensoredDistribution: -1}


def get_censoring_sign(fn: dist.Distribution) -> int:
    """1 if `fn` is censored on the right, −1 if on the left, and else 0."""
    return next(
        (sign for kind, sign in _SIGNS.items() if isinstance(unwrap_distribution(fn), kind)), 0
    )


def estimate_limits(values: np.ndarray, censored: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's limit, under censoring on the right.

    A censored row's limit is its value. Another's lies beyond its value, and is a quantile of the
    reverse Kaplan-Meier estimate there. That is the common limit if there is one, and inf beyond
    the last.
    """
    limits, survival = estimate_censoring_survival(values, censored, weights)
    order = np.argsort(values)
    levels = (np.argsort(order) + 0.5) * 0.6180339887 % 1  # even, and free of the row order
    remaining = levels * survival[np.searchsorted(limits, values)]
    indices = np.searchsorted(-survival[1:], -remaining)
    return np.where(censored, values, np.r_[limits, np.inf][indices])


class CensoredRecord(dist.Distribution):
    """The base of the censored distribution `fn`, with its mass beyond `limit` moved to `limit`."""

    support = dist.constraints.real

    def __init__(self, fn: dist.Distribution, limit: jax.Array) -> None:
        self.base, self.sign, self.limit = (
            unwrap_distribution(fn).base_dist,
            get_censoring_sign(fn),
            limit,
        )
        super().__init__(jnp.shape(limit), validate_args=False)

    def sample(self, key: jax.Array, sample_shape: tuple = ()) -> jax.Array:
        draws = self.base.expand(self.batch_shape).sample(key, sample_shape)
        return jnp.where(self.sign * (draws - self.limit) > 0, self.limit, draws)

    def log_prob(self, value: Any, intermediates: list | None = None) -> jax.Array:
        below = self.base.cdf(jnp.where(jnp.isinf(self.limit), value, self.limit))
        atom = jnp.log(1 - below if self.sign > 0 else below)
        return jnp.where(value == self.limit, atom, log_density(self.base, value))
