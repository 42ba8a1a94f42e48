"""The log-densities of the user's `Grid` of competitors."""

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ModelError
from ..model.consistency import select_parameter_values
from ..model.program import Model
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.compilation import jit_program
from ..settings import Grid
from ..validation import require_memory


@jit_program
def _evaluate_candidates(model: Model, values: dict) -> tuple[jax.Array, jax.Array]:
    def evaluate_candidate(candidate: dict) -> tuple[jax.Array, jax.Array]:
        trace = model.trace_values(candidate)
        inside = [jnp.all(trace[k]["fn"].support(trace[k]["value"])) for k in candidate]
        return model.compute_pointwise_at(candidate), jnp.stack(inside)

    return jax.lax.map(evaluate_candidate, values)


def evaluate_grid(model_data: ModelData, grid: Grid) -> np.ndarray:
    values = select_parameter_values(model_data, dict(grid.values), "the Grid", 1)
    if unknown := set(grid.values) - set(values):
        raise ModelError(
            f"The Grid names {sorted(unknown)}, but the parameters are {list(values)}."
        )
    size = 24.0 * len(grid) * len(model_data.weights)
    require_memory(size, f"A Grid of {len(grid)} candidates", "Use fewer, or competitor='auto'.")
    l_batch, inside = jax.device_get(
        _evaluate_candidates(model_data.model, jax.tree.map(as_default_float, values))
    )
    for candidate, site in np.argwhere(~inside)[:1]:
        name = sorted(values)[site]
        raise ModelError(
            f"The Grid value {values[name][candidate]} of site '{name}' is outside the support of "
            "its prior. Remove it."
        )
    return l_batch
