"""The names under which sites and their axes are stored, and the labels along those axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import ModelError
from ..model.data import as_array, get_indexes, is_numeric
from ..model.layout import Observed
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float

SAMPLE_DIMS = ("chain", "draw")


def get_stored_name(site: str) -> str:
    """`handlers.scope` puts slashes in names, which a DataTree or a netCDF file cannot hold."""
    return site.replace("/", ".")


def get_default_dims(site: str, rank: int) -> list[str]:
    return [f"{get_stored_name(site)}_dim_{i}" for i in range(rank)]


def check_names(sites: Iterable[str], reserved: Iterable[str]) -> None:
    """Refuse sites that one table cannot hold side by side, or beside the `reserved` names."""
    owners: dict[str, str] = {}
    reserved = set(reserved)
    for site in sites:
        name = get_stored_name(site)
        if name in reserved:
            raise ModelError(
                f"Site '{site}' has the name of an axis or a column of the result. Rename the site, "
                "or the axis if it is one of your dims."
            )
        if owners.setdefault(name, site) != site:
            raise ModelError(
                f"Sites '{owners[name]}' and '{site}' would both be stored as '{name}'. Rename one."
            )


def _find_row_order(model_data: ModelData, site: Observed) -> np.ndarray:
    """For each row of a site, its row in the arguments: the model may have reordered them."""
    length = site.shape[0]
    default_order = np.arange(length)[:: -1 if site.is_reversed else 1]
    if site.is_factor or site.size != length or site.event_shape:
        return default_order
    values, columns = model_data.get_rows(site)[:, 0], []
    for array in map(as_array, model_data.arguments.get_leaves()):
        if isinstance(array, np.ndarray) and is_numeric(array) and array.shape == (length,):
            columns.append(as_default_float(array))
    for order in (default_order, default_order[::-1]):
        if any(np.array_equal(column[order], values, equal_nan=True) for column in columns):
            return order
    if len(np.unique(values)) == length:
        for column in columns:
            if np.array_equal(np.sort(column), np.sort(values)):
                return np.argsort(column)[np.argsort(np.argsort(values))]
    return default_order


def _find_row_labels(model_data: ModelData, site: Observed) -> pd.Index | None:
    """The index of the data that has the site's length; that of an argument of its name first."""
    named = [(name != site.name, index) for name, _, index in get_indexes(model_data.arguments)]
    indexes = [index for _, index in sorted(named, key=lambda pair: pair[0])]
    for index in (model_data.arguments.index, *indexes):
        if index is not None and len(index) == site.shape[0]:
            return index
    return None


class Labels:
    """Names the axes of sites: by the user's dims and coords, else by pandas indexes."""

    def __init__(
        self,
        model_data: ModelData,
        shapes: Mapping[str, tuple],
        coords: Mapping | None,
        dims: Mapping | None,
    ) -> None:
        self.coords = {
            get_stored_name(str(k)): _make_storable(v) for k, v in (coords or {}).items()
        }
        self.sizes = {name: len(values) for name, values in self.coords.items()}
        if unknown := set(dims or {}) - set(shapes):
            raise ModelError(
                f"dims names {sorted(unknown)}, but the model's sites are {list(shapes)}."
            )
        self.dims = {
            name: self._name_axes(name, shape, (dims or {}).get(name, []))
            for name, shape in shapes.items()
        }
        observed = {s.name: s for s in model_data.layout.sites + model_data.layout.ordinary_sites}
        for names in (observed.keys(), shapes.keys() - observed.keys()):
            check_names(sorted(names), [*SAMPLE_DIMS, *(d for n in names for d in self.dims[n])])
        for name, site in observed.items():
            if site.shape and (dim := self.dims[name][0]) not in self.coords:
                if (index := _find_row_labels(model_data, site)) is not None:
                    self.coords[dim] = _make_storable(index[_find_row_order(model_data, site)])
                elif site.is_reversed:
                    self.coords[dim] = _find_row_order(model_data, site)

    def _name_axes(self, name: str, shape: tuple, given: str | Sequence[str]) -> list[str]:
        given = [
            get_stored_name(str(dim)) for dim in ([given] if isinstance(given, str) else given)
        ]
        if len(given) > len(shape):
            raise ModelError(
                f"dims gives site '{name}' the axes {given}, but its shape is {shape}."
            )
        if len({*given, *SAMPLE_DIMS}) < len(given) + len(SAMPLE_DIMS):
            raise ModelError(
                f"dims gives site '{name}' the axes {given}. Give each a name of its own, other "
                f"than {SAMPLE_DIMS}."
            )
        axes = given + get_default_dims(name, len(shape))[len(given) :]
        for dim, size in zip(axes, shape, strict=True):
            if self.sizes.setdefault(dim, size) != size:
                raise ModelError(
                    f"Axis '{dim}' of site '{name}' has length {size}, but {self.sizes[dim]} "
                    "elsewhere in coords or dims. Give one label for each element."
                )
        return axes

    def make_dataset(
        self, arrays: Mapping[str, Any], has_sample_dims: bool = True, sites: Mapping | None = None
    ) -> xr.Dataset:
        """`sites` gives the site of each array whose name is not a site's."""
        leading_dims, variables = list(SAMPLE_DIMS) if has_sample_dims else [], {}
        sizes: dict[str, int] = {}
        for name, array in arrays.items():
            names = (leading_dims + self.dims.get((sites or {}).get(name, name), []))[
                : len(array.shape)
            ]
            variables[get_stored_name(name)] = xr.Variable(names, array)
            sizes.update(zip(names, array.shape, strict=True))
        coords = {dim: self.coords.get(dim, np.arange(size)) for dim, size in sizes.items()}
        return xr.Dataset(variables, coords)


def _make_storable(labels: Any) -> np.ndarray:
    """Labels as an array that netCDF can hold: numbers, plain times or text."""
    index = pd.Index(labels)
    array = np.array(index)
    return array if array.dtype.kind in "iufM" else np.array([str(v) for v in index], dtype=str)
