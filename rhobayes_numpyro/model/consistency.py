"""Checks that several models, or a model and parameter values, belong together."""

import numpy as np

from ..errors import ModelError
from .reader import ModelData


def select_parameter_values(
    model_data: ModelData, values: dict, source_name: str, batch_ndim: int
) -> dict:
    """Keep the values of the model's parameters, which must all be there in their own shapes."""
    expected = {p.name: p.shape for p in model_data.layout.parameters}
    for name, shape in expected.items():
        if name not in values or np.shape(values[name])[batch_ndim:] != shape:
            found = f"has shape {np.shape(values[name])}" if name in values else "is missing"
            raise ModelError(
                f"Site '{name}' {found} in {source_name}. Give a value for each of {expected} (name: shape)"
                f"{', with candidates on a leading axis' if batch_ndim else ''}."
            )
    return {name: values[name] for name in expected}


def check_same_observations(model_data_by_name: dict[str, ModelData]) -> None:
    """Refuse models whose densities are not of the same values."""
    (first_name, first), *rest = model_data_by_name.items()
    for name, model_data in rest:
        same = len(model_data.layout.sites) == len(first.layout.sites) and np.array_equal(
            model_data.weights, first.weights
        )
        for a, b in zip(model_data.layout.sites, first.layout.sites, strict=False):
            same &= (
                a.is_factor
                or b.is_factor
                or (
                    a.is_discrete == b.is_discrete
                    and np.array_equal(model_data.get_rows(a), first.get_rows(b), True)
                )
            )
        if not same:
            raise ModelError(
                f"Models '{first_name}' and '{name}' do not observe the same values at sites "
                f"{[s.name for s in first.layout.sites]}, in one order and all discrete or all "
                "continuous. Put a change of scale in the distribution, not in the data."
            )
