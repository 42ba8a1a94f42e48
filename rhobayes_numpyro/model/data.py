"""Data as users hold it, and the forms in which a model can receive it."""

import difflib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from jax.sharding import Mesh, NamedSharding
from narwhals.stable.v2.dependencies import is_into_dataframe, is_into_series
from narwhals.stable.v2.typing import IntoDataFrame

from ..errors import ModelError

type Data = Mapping[str, Any] | tuple | IntoDataFrame | None


class Arguments(NamedTuple):
    """`index` holds the row labels of the data frame whose columns are the `kwargs`, if any."""

    args: tuple
    kwargs: dict[str, Any]
    index: Any = None

    def get_named(self) -> dict[str, Any]:
        return {f"argument {i}": v for i, v in enumerate(self.args)} | self.kwargs

    def map(self, function: Callable[[Any], Any]) -> "Arguments":
        """Apply `function` to every leaf. A list of numbers is one leaf."""

        def apply(value: Any) -> Any:
            if type(value) is dict:  # JAX would sort its keys, and a model may iterate over them
                return {key: apply(item) for key, item in value.items()}
            if jax.tree_util.all_leaves([value]) or _is_number_list(value):
                return function(value)
            return jax.tree.map(apply, value, is_leaf=lambda item: item is not value)

        return Arguments(tuple(map(apply, self.args)), apply(self.kwargs), self.index)

    def get_leaves(self) -> list:
        leaves: list = []
        self.map(leaves.append)
        return leaves


def _is_number_list(value: object) -> bool:
    return isinstance(value, list) and is_numeric(as_array(value))


def is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype)
    return is_array and value.dtype.kind in "biuf"


def is_tabular(value: object) -> bool:
    """Whether `value` is a data frame or a series of any library that Narwhals supports."""
    return is_into_dataframe(value) or is_into_series(value)


def _read_columns(model: Callable, table: Any) -> Arguments:
    """The columns that `model` takes, as arrays. The others are ignored."""
    frame = nw.from_native(table, eager_only=True)
    parameters = inspect.signature(model).parameters
    columns = {str(name): name for name in frame.columns}
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in () if takes_all else parameters.keys() - columns.keys():
        unused_columns = {
            column.strip().casefold(): column for column in columns.keys() - parameters.keys()
        }
        for match in difflib.get_close_matches(name.casefold(), unused_columns, cutoff=0.85):
            raise ModelError(
                f"The data have a column {unused_columns[match]!r}, but the model's argument is {name!r}. "
                "Rename the column, or drop it to use the argument's default."
            )
    kwargs = {
        name: as_array(frame.get_column(column).to_native())
        for name, column in columns.items()
        if takes_all or name in parameters
    }
    return Arguments((), kwargs, nw.maybe_get_index(frame))


def as_arguments(model: Callable, data: Data | Arguments) -> Arguments:
    if not callable(model):
        raise ModelError(f"model must be a NumPyro model function; got {type(model).__name__}.")
    if isinstance(data, Arguments):
        arguments = data
    elif data is None or isinstance(data, tuple):
        arguments = Arguments(data or (), {})
    elif isinstance(data, Mapping):
        arguments = Arguments((), {str(k): v for k, v in data.items()})
    elif is_into_dataframe(data):
        arguments = _read_columns(model, data)
    else:
        raise ModelError(
            "data must be a dict of the model's keyword arguments, a tuple of its positional ones "
            f"or an eager data frame; got {type(data).__name__}. For a single argument write "
            "(value,), and for a lazy frame call collect()."
        )
    _check_indexes(arguments)
    return arguments


def get_indexes(arguments: Arguments) -> Iterator[tuple[str, Any, pd.Index]]:
    """The name of the argument, the series or frame, and its row labels, wherever there are any."""
    for name, value in arguments.get_named().items():
        for leaf in filter(is_tabular, Arguments((value,), {}).get_leaves()):
            index = nw.maybe_get_index(nw.from_native(leaf, allow_series=True, eager_only=True))
            if index is not None:
                yield name, leaf, index


def _check_indexes(arguments: Arguments) -> None:
    """Refuse two arguments that have the same row labels in different orders."""
    distinct: list[tuple[str, pd.Index]] = []
    for name, _, index in get_indexes(arguments):
        if not any(index.equals(other) for _, other in distinct):
            distinct.append((name, index))
    for (first_name, first), (name, index) in itertools.combinations(distinct, 2):
        if len(first) == len(index) and index.isin(first).all() and first.isin(index).all():
            row = int(np.argmax(np.asarray(index != first)))
            raise ModelError(
                f"The indexes of '{first_name}' and '{name}' differ in order: position {row} has the "
                f"labels {first[row]} and {index[row]}. Pair the rows by label with reindex() or "
                "sort_index(), or by position with to_numpy()."
            )


def as_array(value: Any) -> Any:
    """A container as a NumPy array of its own dtype, with NaN for missing numbers.

    Anything else is unchanged, and so is a list that does not hold numbers.
    """
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan) if value.mask.any() else value.data
    if is_tabular(value):
        array = nw.from_native(value, allow_series=True, eager_only=True).to_numpy()
    elif isinstance(value, list | range | np.ndarray) or hasattr(value, "to_numpy"):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):  # ragged, or it holds tracers
            return value
    else:
        return value
    if array.dtype == object and not any(isinstance(v, str) for v in array.flat):
        try:
            return np.where(pd.isna(array), np.nan, array).astype(float)
        except (TypeError, ValueError):
            pass
    return value if isinstance(value, list) and array.dtype.kind not in "biuf" else array


def make_read_only(value: Any) -> Any:
    """The value itself, but in a form that the model cannot write to."""
    if isinstance(value, np.ma.MaskedArray):  # JAX would ignore its mask
        return as_array(value)
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.copy(deep=False)  # pandas copies on write
    if isinstance(value, jax.Array) and isinstance(value.sharding, NamedSharding):
        # Automatic axes let the compiler place the intermediate values.
        mesh = Mesh(value.sharding.mesh.devices, value.sharding.mesh.axis_names)
        return jax.device_put(value, NamedSharding(mesh, value.sharding.spec))
    return list(value) if isinstance(value, list) else value


def convert_leaf(value: Any) -> Any:
    """A container as a NumPy array that the model may write to."""
    array = as_array(value)
    return array.copy() if isinstance(array, np.ndarray) else make_read_only(array)


def convert_unless_dataframe(value: Any) -> Any:
    """`convert_leaf`, except for a data frame, whose columns the model may read by name."""
    return make_read_only(value) if is_into_dataframe(value) else convert_leaf(value)
