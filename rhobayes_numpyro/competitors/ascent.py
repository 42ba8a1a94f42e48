"""The competitor as the result of an inner ascent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optimistix as optx

from ..contrast import Contrast
from ..model.program import Model
from ..numerics.arrays import Array
from ..numerics.gaussian import GaussianApproximation
from .table import TableCompetitor

OFFSET_COUNT = 8
_MAX_STEPS = 60


class AscentCompetitor(NamedTuple):
    """BFGS in the competitor, from the best of the table's `points` and the best of θ + `offsets`.

    The second start is there because, with far outliers, the maximiser follows t. `offsets` is None
    if θ belongs to another model. No start depends on earlier calls, so Ψ is a function of θ alone,
    and by the envelope theorem its gradient is taken with the maximiser held fixed.
    """

    model: Model
    table: TableCompetitor
    points: Array
    offsets: Array | None
    approximation: GaussianApproximation

    def compute_psi(self, contrast: Contrast, theta: jax.Array, l: jax.Array) -> jax.Array:
        own = contrast.add_background(jax.lax.stop_gradient(l))

        def compute_loss(point: jax.Array) -> jax.Array:
            log_prior, competitor = self.model.evaluate(point)
            return jnp.where(
                log_prior > -jnp.inf, -4 * contrast.sum_contrast(competitor, own), 1e30
            )

        def minimize_from(start: jax.Array) -> tuple[jax.Array, jax.Array]:
            approximation = GaussianApproximation(start, self.approximation.factor)
            solution: optx.Solution = optx.minimise(
                lambda z, _: compute_loss(approximation.to_theta(z)),
                optx.BFGS(rtol=0.0, atol=3e-3),
                jnp.zeros_like(start),
                max_steps=_MAX_STEPS,
                throw=False,
            )
            final_state = solution.state
            return approximation.to_theta(solution.value), final_state.f_info.f

        starts = self.points[self.table.find_best_index(contrast, l)][None]
        if self.offsets is not None:
            nearby = jax.lax.stop_gradient(theta) + self.offsets
            starts = jnp.concatenate(
                [starts, nearby[jax.vmap(compute_loss)(nearby).argmin()][None]]
            )
        ends, losses = jax.lax.map(minimize_from, jax.lax.stop_gradient(starts))
        best_log_density = self.model.evaluate(ends[jnp.nanargmin(losses)])[1]
        value = -contrast.sum_contrast(l, contrast.add_background(best_log_density))
        return jnp.maximum(value, self.table.compute_psi(contrast, theta, l))
