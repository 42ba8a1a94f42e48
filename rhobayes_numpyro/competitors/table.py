"""Competitors that hold their candidates' densities."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..contrast import Contrast
from ..numerics.arrays import Array, as_default_float

_BLOCK_SIZE = 8


def get_table_capacity(n: int) -> int:
    """How many automatic candidates a table holds: about half a million densities' worth.

    XLA would hoist a sole block out of the loop in `find_best_index`, and always evaluate it.
    """
    block_count = max(2**19 // n // _BLOCK_SIZE, 2)
    return 1 if n > 2**18 else min(block_count * _BLOCK_SIZE, 256)


def _get_block_size(size: int) -> int:
    return _BLOCK_SIZE if size <= 256 else 256


class TableCompetitor(NamedTuple):
    """A hard maximum over the first `candidate_count` rows of log-densities with the background added.

    The rows are padded to a fixed number, so that adding candidates compiles nothing. `lower_bound` is 0
    if t may be its own competitor, and −inf if not.
    """

    log_densities: Array
    candidate_count: Array
    lower_bound: Array

    @classmethod
    def from_log_densities(
        cls, l_batch: Sequence[np.ndarray], size: int, lower_bound: float = -np.inf
    ) -> "TableCompetitor":
        padded, block = (
            np.zeros((size, len(l_batch[0])), as_default_float(0).dtype),
            _get_block_size(size),
        )
        padded[: len(l_batch)] = l_batch
        # Pad the last block; later entries are never read.
        padded[len(l_batch) : -(-len(l_batch) // block) * block] = padded[0]
        return cls(jax.device_put(padded), np.int32(len(l_batch)), as_default_float(lower_bound))

    def find_best_index(self, contrast: Contrast, l: jax.Array) -> jax.Array:
        """The index of the best row, found without gradients."""
        size = len(self.log_densities)
        if size == 1:
            return jnp.int32(0)
        l, block = jax.lax.stop_gradient(l), _get_block_size(size)

        def scan_block(i: jax.Array, carry: tuple) -> tuple:
            start = jnp.minimum(i * block, size - min(block, size))
            l_batch = jax.lax.dynamic_slice_in_dim(self.log_densities, start, min(block, size))
            psi_values = -contrast.sum_contrast(l, l_batch)
            index = jnp.where(psi_values.max() > carry[0], start + psi_values.argmax(), carry[1])
            return jnp.maximum(psi_values.max(), carry[0]), index.astype(jnp.int32)

        blocks = jnp.where(self.candidate_count > 1, -(-self.candidate_count // block), 0)
        return jax.lax.fori_loop(0, blocks, scan_block, (as_default_float(-np.inf), np.int32(0)))[1]

    def compute_psi(self, contrast: Contrast, theta: jax.Array, l: jax.Array) -> jax.Array:
        value = -contrast.sum_contrast(l, self.log_densities[self.find_best_index(contrast, l)])
        return jnp.where(value < self.lower_bound, self.lower_bound, value)


class SoftMaxCompetitor(NamedTuple):
    """T log Σ_k exp(Ψ(X, t, t'_k) / T) over a table's rows."""

    table: TableCompetitor
    temperature: Array

    def compute_psi(self, contrast: Contrast, theta: jax.Array, l: jax.Array) -> jax.Array:
        psi_values = -contrast.sum_contrast(l, self.table.log_densities) / self.temperature
        is_used = jnp.arange(len(psi_values)) < self.table.candidate_count
        return self.temperature * jax.nn.logsumexp(jnp.where(is_used, psi_values, -jnp.inf))
