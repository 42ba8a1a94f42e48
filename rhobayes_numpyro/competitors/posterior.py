"""The competitor that is penalised by its divergence from the prior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..contrast import Contrast
from ..numerics.arrays import Array


class PosteriorCompetitor(NamedTuple):
    """The competitor of a model with too many parameters for a supremum: the pilot posterior.

    `log_density` is each observation's mean log-density under it, with the background added. One
    observation counts as four terms on a quarter of its log-ratio each. Under a single term it
    could hold a latent of its own by a factor of only e^β, and on clean data such latents would
    drift back to their prior.
    """

    log_density: Array

    def compute_psi(self, contrast: Contrast, theta: jax.Array, l: jax.Array) -> jax.Array:
        return 4 * contrast.weights @ jnp.tanh((self.log_density - contrast.add_background(l)) / 16)
