"""The model's log-densities and their weighted gradients, at many θ and on some of the rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..contrast import clip_log_density
from ..model.parameters import SiteParameters, extract_parameters
from ..model.program import Model
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float, split_batches
from ..numerics.compilation import jit_program


class Evaluation(NamedTuple):
    """The model at several θ, which are on the leading axis of every array."""

    theta: np.ndarray
    log_prior: np.ndarray
    l: np.ndarray
    sites: list[SiteParameters]


@functools.partial(jit_program, optimization_level=1)
def _evaluate_batch(model: Model, thetas: jax.Array, weights: jax.Array | None) -> tuple:
    """Without `weights` it takes no gradient."""

    def compute_log_density(theta: jax.Array, weights: jax.Array) -> tuple:
        log_prior, l = model.evaluate(theta)
        return log_prior + weights @ clip_log_density(l), (
            log_prior,
            l,
            extract_parameters(model, theta),
        )

    if weights is None:
        zeros = jnp.zeros(model.layout.observation_count)
        return None, jax.vmap(lambda theta: compute_log_density(theta, zeros)[1])(thetas)
    return jax.vmap(jax.grad(compute_log_density, has_aux=True))(thetas, weights)


def split_rows(rows: np.ndarray, parts: list[slice]) -> list[np.ndarray]:
    """The flat indices `rows` that lie in each of `parts`, counted from its start."""
    return [rows[(rows >= part.start) & (rows < part.stop)] - part.start for part in parts]


class Likelihood(NamedTuple):
    """`rows` are sorted flat indices of the observations, or None for all of them.

    The model always runs on all its data, so a subsample compiles nothing, and its rows keep their
    lags and their standardisation. If `has_gradient`, one program gives the values and the gradients.
    """

    model_data: ModelData
    rows: np.ndarray | None = None
    has_gradient: bool = True

    @property
    def weights(self) -> np.ndarray:
        return self.model_data.weights if self.rows is None else self.model_data.weights[self.rows]

    def _split_batches(self, count: int) -> np.ndarray:
        return split_batches(
            np.arange(count), int(np.clip(2**16 // len(self.model_data.weights), 1, 24))
        )

    def _take_rows(self, values: tuple) -> tuple:
        if self.rows is None:
            return values
        (log_prior, l, sites), slices = jax.device_get(values), self.model_data.layout.slices
        local = split_rows(self.rows, [part for _, part in slices])
        return log_prior, l[:, self.rows], list(map(SiteParameters.take_rows, sites, local))

    def evaluate(self, thetas: np.ndarray, dtype: DTypeLike = float) -> Evaluation:
        indices = self._split_batches(len(thetas))
        weights = as_default_float(np.zeros((indices.shape[1], len(self.model_data.weights))))
        parts = [
            self._take_rows(
                _evaluate_batch(
                    self.model_data.model, batch, weights if self.has_gradient else None
                )[1]
            )
            for batch in as_default_float(thetas)[indices]
        ]
        joined = jax.tree.map(lambda *v: np.concatenate(v, dtype=dtype)[: len(thetas)], *parts)
        return Evaluation(thetas, *joined)

    def compute_gradients(self, thetas: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted log-posterior's gradients. Consecutive `thetas` share a row of `weights`."""
        padded = as_default_float(np.zeros((len(weights), len(self.model_data.weights))))
        padded[:, slice(None) if self.rows is None else self.rows] = weights
        parts = [
            _evaluate_batch(
                self.model_data.model,
                as_default_float(thetas[indices]),
                padded[indices * len(weights) // len(thetas)],
            )[0]
            for indices in self._split_batches(len(thetas))
        ]
        return np.concatenate(parts, dtype=float)[: len(thetas)]
