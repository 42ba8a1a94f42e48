"""A point estimate."""

import jax
import numpy as np

from ..model.program import Model, get_site_values
from ..numerics.arrays import as_default_float
from ..numerics.compilation import jit_program


@jit_program
def compute_site_values(model: Model, theta: jax.Array) -> dict[str, jax.Array]:
    return get_site_values(model, theta, None)


class Estimate(dict):
    """A mapping from site name to value. `value` is the criterion that those values reach."""

    def __init__(self, model: Model, theta: np.ndarray, value: float) -> None:
        super().__init__(jax.device_get(compute_site_values(model, as_default_float(theta))))
        self.value = float(value)

    @property
    def psi(self) -> float:
        """For the ρ-estimator, Ψ(X, t)."""
        return self.value
