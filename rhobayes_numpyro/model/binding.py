"""Choose the form in which a model receives its arguments.

The first choice is the arguments as they are, which is what stock NUTS passes. The other forms serve
only where the model does not run on those.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ModelError
from .data import (
    Arguments,
    as_array,
    convert_leaf,
    convert_unless_dataframe,
    is_numeric,
    make_read_only,
)
from .graph import compute_integer_products
from .tracing import BoundModel, trace_model

_INT32_MAX = np.iinfo(np.int32).max
_MIN_OFFSET = 1e6  # the magnitude beyond which an array is checked for rounding
_MIN_LEVELS = 16  # distinct 32-bit floats that the range of such an array must span


def _is_integer_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu"


def _loses_float32_precision(array: object) -> bool:
    """Whether `array` is a large offset with differences that 32-bit floats cannot resolve."""
    if jax.enable_x64.value or not isinstance(array, np.ndarray) or not is_numeric(array):
        return False
    if array.dtype.itemsize < 8 or not array.size:
        return False
    low, high = float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
    size = max(abs(low), abs(high))
    return size > _MIN_OFFSET and 0 < high - low < _MIN_LEVELS * size * 2.0**-23


def _make_rounding_error(array: np.ndarray) -> ModelError:
    return ModelError(
        f"The model passes JAX an array of values from {np.nanmin(array)} to {np.nanmax(array)}, "
        "whose differences 32 bits round away. Subtract an offset from it with NumPy first, or call "
        "numpyro.enable_x64()."
    )


def _stage_leaf(value: Any, max_integer: float = np.inf) -> Any:
    """An array as a traced JAX array, for a model with `.at`, a traced index or a weight of 0.

    Integers beyond `max_integer` become floats, whose powers do not overflow.
    """
    array = convert_unless_dataframe(value)
    if not is_numeric(array):
        return array
    if _is_integer_array(array) and np.abs(array).max(initial=0) > max_integer:
        array = array.astype(float)
    if _loses_float32_precision(array) and (
        array.dtype.kind == "f" or np.abs(array).max() > _INT32_MAX
    ):
        raise _make_rounding_error(array)
    return jnp.array(array)


def _call_model(model: Callable, arguments: Arguments, convert: Callable) -> Any:
    converted = arguments.map(convert)
    return model(*converted.args, **converted.kwargs)


def _describe_failure(arguments: Arguments, cause: Exception) -> ModelError:
    arrays = {name: as_array(value) for name, value in arguments.get_named().items()}
    text = {
        name: np.asarray(array, object).flat[0]
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and array.size and not is_numeric(array)
    }
    hint = f"These arguments are not numbers: {text}. Convert them, as with pd.to_numeric. "
    return ModelError(
        f"{hint if text else ''}The model does not run on these data: {type(cause).__name__}: "
        f"{cause}\nCheck that `data` matches the model's arguments, and that every array is numeric."
    )


def _trace_with_fallbacks(
    model: Callable, arguments: Arguments, unobserved_sites: Collection[str]
) -> BoundModel:
    errors: list[Exception] = []
    staged = functools.partial(_stage_leaf, max_integer=_INT32_MAX**0.25), _stage_leaf
    for convert in (make_read_only, convert_unless_dataframe, convert_leaf, *staged):
        call = functools.partial(_call_model, model, arguments, convert)
        try:
            return trace_model(call, unobserved_sites)._replace(is_staged=convert in staged)
        except Exception as error:  # user code may raise anything
            errors.append(error)
    # The second form is the one that the user can most easily reproduce.
    cause = next((error for error in errors[::-1] if isinstance(error, ModelError)), errors[1])
    if isinstance(cause, ModelError):
        raise cause
    raise _describe_failure(arguments, cause) from cause


def _find_overflows(binding: BoundModel, unobserved_sites: Collection[str]) -> list[np.ndarray]:
    """The integers, from a trace in 64 bits, that `binding` silently reduces modulo 2³²."""
    with jax.enable_x64(True):
        try:
            wide = trace_model(binding.call, unobserved_sites)
        except TypeError:  # the model mixes the default dtype with a fixed one
            return []
        scalars, *constants = wide.arrays
        found = map(np.asarray, compute_integer_products(wide.traced.graph, wide.arrays))
        integers = [*map(np.asarray, filter(_is_integer_array, constants)), *found]
    # An integer scalar is converted to a float as it is traced, after the reduction.
    large = scalars[(np.abs(scalars) > _INT32_MAX) & (np.abs(scalars) < 2.0**63)]
    integers += list(large[~np.isin(large.astype(np.float32), binding.arrays[0])])
    return [array for array in integers if np.abs(array).max(initial=0) > _INT32_MAX]


def _convert_to_float(arguments: Arguments, target: Any) -> Arguments:
    return arguments.map(lambda v: as_array(v).astype(float) if v is target else v)


def _avoid_integer_overflow(
    model: Callable, arguments: Arguments, binding: BoundModel, unobserved_sites: Collection[str]
) -> BoundModel:
    """Pass as floats the integer arguments that make an integer overflow in JAX."""
    integers = [v for v in arguments.get_leaves() if _is_integer_array(as_array(v))]
    if jax.enable_x64.value or not integers:
        return binding
    overflows = _find_overflows(binding, unobserved_sites)
    for array in filter(_loses_float32_precision, overflows):
        raise _make_rounding_error(array)
    for target in integers if overflows else ():
        converted = _convert_to_float(arguments, target)
        try:
            candidate = _trace_with_fallbacks(model, converted, unobserved_sites)
        except ModelError:  # the argument is an index or a size
            continue
        if len(remaining := _find_overflows(candidate, unobserved_sites)) < len(overflows):
            arguments, binding, overflows = converted, candidate, remaining
    if overflows:
        raise ModelError(
            f"The model gives JAX the integer {np.abs(overflows[0]).max():.0f}, and 32 bits hold at "
            f"most {_INT32_MAX}. Convert it with astype(float), or call numpyro.enable_x64() first."
        )
    return binding


def _check_rounding(arguments: Arguments, binding: BoundModel) -> None:
    """Refuse an argument of floats that reaches JAX whole, if its differences are lost there."""
    for array in filter(_loses_float32_precision, map(as_array, arguments.get_leaves())):
        if array.dtype.kind == "f":
            rounded = array.astype(np.float32)
            constants = (c for c in binding.arrays if isinstance(c, np.ndarray))
            if any(np.array_equal(rounded, constant, equal_nan=True) for constant in constants):
                raise _make_rounding_error(array)


def bind_model(
    model: Callable, arguments: Arguments, unobserved_sites: Collection[str] = ()
) -> BoundModel:
    """Trace `model` on the first form of its arguments that it runs on, and copy its constants."""
    binding = _trace_with_fallbacks(model, arguments, unobserved_sites)
    _check_rounding(arguments, binding)
    binding = _avoid_integer_overflow(model, arguments, binding, unobserved_sites)
    copies = [
        a if isinstance(a, jax.Array) else jax.device_put(np.array(a)) for a in binding.arrays
    ]
    return binding._replace(arrays=tuple(copies))
