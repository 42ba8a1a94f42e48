"""Arrays of size draws × n that are computed when they are read."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from xarray.backends import BackendArray
from xarray.core import indexing

from ..validation import require_memory


class LazyDrawArray(BackendArray):
    """`compute(indices)` gives the values of the draws with those flat indices."""

    def __init__(
        self, compute: Callable[[np.ndarray], np.ndarray], shape: tuple, dtype: DTypeLike
    ) -> None:
        self.compute, self.shape, self.dtype = compute, shape, np.dtype(dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._read
        )

    def __deepcopy__(self, memo: dict) -> "LazyDrawArray":
        return self

    def __reduce__(self) -> tuple:
        return indexing.NumpyIndexingAdapter, (self._read((slice(None),) * len(self.shape)),)

    def _read(self, key: tuple) -> np.ndarray:
        indices = np.arange(math.prod(self.shape[:2])).reshape(self.shape[:2])[key[:2]]
        inner = np.broadcast_to(0, self.shape[2:])[key[2:]].shape
        require_memory(
            float(indices.size) * math.prod(inner) * self.dtype.itemsize,
            f"An array of {indices.size} draws by {math.prod(inner)} observations",
            "Select fewer draws or observations with .isel(...), or drop this group before saving.",
        )
        result = np.empty((indices.size, *inner), self.dtype)
        step = max(2**23 // math.prod(self.shape[2:]), 1)
        for start in range(0, indices.size, step):
            result[start : start + step] = self.compute(indices.ravel()[start : start + step])[
                :, *key[2:]
            ]
        return result.reshape(indices.shape + inner)


def make_lazy_array(
    compute: Callable[[np.ndarray], np.ndarray], shape: tuple, dtype: DTypeLike
) -> Any:
    return indexing.LazilyIndexedArray(LazyDrawArray(compute, shape, dtype))
