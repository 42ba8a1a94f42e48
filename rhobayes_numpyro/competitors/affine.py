"""Competitors that are affine functions of θ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..contrast import Contrast
from ..model.program import Model
from ..numerics.arrays import Array


class AffineCompetitor(NamedTuple):
    """A hard maximum over the points `maximizers[k] + jacobians[k] @ (θ − origin)`.

    With many observations the posterior is so narrow that each local maximiser is affine across
    it. The gradient holds the best one fixed, as it would an exact maximiser. `fallback_log_density` is that
    of a fixed competitor, which keeps Ψ large where the lines no longer hold.
    """

    model: Model
    origin: Array
    maximizers: Array
    jacobians: Array
    fallback_log_density: Array

    def compute_psi(self, contrast: Contrast, theta: jax.Array, l: jax.Array) -> jax.Array:
        best, best_log_density = (
            -contrast.sum_contrast(l, self.fallback_log_density),
            self.fallback_log_density,
        )
        for point in self.maximizers + self.jacobians @ (theta - self.origin):
            log_prior, competitor = self.model.evaluate(point)
            log_density = contrast.add_background(competitor)
            value = jnp.where(
                log_prior > -jnp.inf, -contrast.sum_contrast(l, log_density), -jnp.inf
            )
            best, best_log_density = (
                jnp.fmax(best, value),
                jnp.where(value > best, log_density, best_log_density),
            )
        return jnp.maximum(-contrast.sum_contrast(l, best_log_density), 0)
