"""What every competitor provides."""

from typing import Protocol

import jax

from ..contrast import Contrast


class Competitor(Protocol):
    def compute_psi(self, contrast: Contrast, theta: jax.Array, l: jax.Array) -> jax.Array:
        """Ψ(X, t) for the density t = exp(l) at θ: deterministic, and differentiable in `l`."""
