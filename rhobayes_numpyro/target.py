"""The potential, from a model, a contrast and its competitors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .competitors.affine import AffineCompetitor
from .competitors.ascent import AscentCompetitor
from .competitors.protocol import Competitor
from .competitors.table import TableCompetitor, get_table_capacity
from .contrast import Contrast, get_baseline, make_contrast
from .model.program import Model
from .model.reader import ModelData
from .numerics.arrays import Array, as_default_float, split_batches
from .numerics.compilation import compile_async, jit_program

BATCH_SIZE = 128


class Target(NamedTuple):
    """The density prior(θ) exp(−β Ψ(X, t)). Every field is data, so a refit compiles nothing.

    Ψ is the largest of the competitors' values, each less its penalty. There is more than one only
    in model selection (Baraud and Birgé 2020, equation 50).
    """

    model: Model
    contrast: Contrast
    beta: Array
    competitors: tuple[Competitor, ...]
    penalties: Array

    @property
    def mesh(self) -> Mesh | None:
        return self.model.mesh

    @property
    def has_parameter_dependent_competitor(self) -> bool:
        """Whether the competitor moves with t, which leaves Ψ with kinks and small jumps."""
        return any(isinstance(c, AscentCompetitor | AffineCompetitor) for c in self.competitors)

    def compute_psi(self, theta: jax.Array, l: jax.Array) -> jax.Array:
        values = [c.compute_psi(self.contrast, theta, l) for c in self.competitors]
        if len(values) == 1:
            return values[0] - self.penalties[0]
        return jnp.max(jnp.stack(values) - self.penalties)

    def combine_terms(self, psi: Any, log_prior: Any) -> Any:
        """The unnormalised log-density, on the host or in a compiled program."""
        return log_prior - self.beta * psi

    def log_density(self, theta: jax.Array) -> jax.Array:
        log_prior, l = self.model.evaluate(theta)
        value = self.combine_terms(self.compute_psi(theta, l), log_prior)
        return jnp.where(jnp.isnan(value), -jnp.inf, value)


@functools.partial(jit_program, optimization_level=1)
def _compute_terms(target: Target, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_prior, l = target.model.evaluate(theta)
    return jnp.stack([target.compute_psi(theta, l), log_prior]), l


def compute_terms(target: Target, theta: np.ndarray) -> tuple[float, float, jax.Array]:
    """Ψ, the log-prior and l at one θ."""
    scalars, l = _compute_terms(target, as_default_float(theta))
    return *np.asarray(scalars).tolist(), l


def compute_log_density(target: Target, theta: np.ndarray) -> float:
    """The unnormalised log-density at one θ."""
    psi, log_prior, _ = compute_terms(target, theta)
    return float(
        np.nan_to_num(target.combine_terms(np.float64(psi), log_prior), nan=-np.inf, neginf=-np.inf)
    )


@jit_program
def _compute_log_densities(target: Target, thetas: jax.Array) -> jax.Array:
    return jax.lax.map(
        target.log_density, thetas, batch_size=8 if len(target.contrast.weights) < 2**18 else None
    )


def compute_log_densities(target: Target, thetas: np.ndarray) -> np.ndarray:
    """`compute_log_density` at many θ, in a program of its own that takes `BATCH_SIZE` at a time."""
    parts = [
        _compute_log_densities(target, batch)
        for batch in split_batches(as_default_float(thetas), BATCH_SIZE)
    ]
    return np.concatenate(parts, dtype=float)[: len(thetas)]


def make_abstract_target(model: Model) -> Target:
    """The shapes of a target with automatic candidates, for compiling before the pilot has run."""
    n, dtype = model.layout.observation_count, as_default_float(0).dtype
    row, rows = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((n,), (get_table_capacity(n), n)))
    table = TableCompetitor(rows, np.int32(1), as_default_float(0))
    return Target(
        model,
        Contrast(row, row, np.asarray(False)),
        as_default_float(4),
        (table,),
        as_default_float([0]),
    )


def compile_terms_async(target: Target) -> Callable[[], object]:
    """`compile_async` for `compute_terms`."""
    theta = as_default_float(np.zeros(target.model.layout.dimension))
    return compile_async(_compute_terms, target, theta)


def compile_log_densities_async(target: Target) -> list[Callable]:
    """`compile_async` for `compute_terms` and `compute_log_densities`."""
    thetas = as_default_float(np.zeros((BATCH_SIZE, target.model.layout.dimension)))
    return [
        compile_terms_async(target),
        compile_async(_compute_log_densities, target, thetas),
    ]


def make_bayes_target(model_data: ModelData, weights: np.ndarray, l: np.ndarray) -> Target:
    """The ordinary posterior of weighted data. `l` is subtracted to keep float32 sums accurate."""
    table = TableCompetitor.from_log_densities([get_baseline(l)], get_table_capacity(len(l)))
    contrast = jax.device_put(make_contrast(weights, None, use_log_likelihood=True))
    return Target(model_data.model, contrast, as_default_float(4), (table,), as_default_float([0]))
