"""The product of a tall design matrix and a vector, with the matrix stored in both layouts.

XLA's CPU kernel repacks a matrix whose last axis is contracted, at every call. With a copy of the
transpose, the product and its gradient both contract a first axis, and a batch takes half the time.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ..numerics.compilation import get_full_precision

_MIN_ROW_COUNT = 2000
_MAX_COLUMN_COUNT = 64


def is_design_product(equation: Any) -> bool:
    """Whether a jaxpr's `equation` is a tall matrix times a vector, all of one dtype."""
    if equation.primitive is not jax.lax.dot_general_p:
        return False
    matrix, vector, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return (
        equation.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
        and (matrix.ndim, vector.ndim) == (2, 1)
        and matrix.dtype == vector.dtype == result.dtype
        and matrix.shape[0] >= _MIN_ROW_COUNT
        and 1 < matrix.shape[1] <= _MAX_COLUMN_COUNT
    )


@jax.custom_jvp
def multiply_design(matrix: jax.Array, vector: jax.Array, transpose: jax.Array) -> jax.Array:
    """`matrix @ vector`. It is differentiable in `vector` alone."""
    return jnp.matmul(vector, transpose, precision=get_full_precision())


@multiply_design.defjvp
def _differentiate_product(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return multiply_design(*primals), jnp.matmul(
        primals[0], tangents[1], precision=get_full_precision()
    )
