"""Helpers for NumPy arrays and for pytrees of them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

type Array = np.ndarray | jax.Array
type Index = np.ndarray | Sequence[int] | slice


def as_default_float(values: Any) -> np.ndarray:
    """A NumPy array in JAX's working precision."""
    with np.errstate(over="ignore"):
        return np.asarray(values, jax.dtypes.canonicalize_dtype(float))


def split_batches(values: np.ndarray, size: int) -> np.ndarray:
    """`values` in batches of one size, the last filled up with repeats, so that one program takes all."""
    return np.resize(values, (-(-len(values) // size), size, *values.shape[1:]))


def draw_key(rng: np.random.Generator, *batch_shape: int) -> np.ndarray:
    """A raw JAX key, or a batch of them, made without compiling anything."""
    return rng.integers(2**32, size=(*batch_shape, 2), dtype=np.uint32)


def tree_take[T](tree: T, indices: Index) -> T:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda array: array[indices], tree)


def tree_concatenate[T](trees: Sequence[T]) -> T:
    """Join the leading axes of every array."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)


def tree_set[T](tree: T, indices: Index, new: T) -> T:
    """A copy of `tree` that has `new` at these `indices` of the leading axis."""

    def replace(array: np.ndarray, values: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[indices] = values
        return array

    return jax.tree.map(replace, tree, new)
