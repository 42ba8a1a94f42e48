"""Predictions averaged over several models of the same observations."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from numpyro.primitives import Messenger

from ..model.data import Data
from .container import Fit, get_group
from .labels import check_names, get_stored_name
from .prediction import as_dataset, predict


class _ExpandSites(Messenger):
    """Gives the sites in `shapes`, by stored name, that many independent draws."""

    def __init__(self, model: Callable, shapes: Mapping[str, tuple]) -> None:
        super().__init__(model)
        self.shapes = shapes

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "sample" and (shape := self.shapes.get(get_stored_name(msg["name"]))):
            msg["fn"] = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim])


def average_predictions(
    fits: Mapping[str, Fit],
    models: Mapping[str, Callable],
    probabilities: np.ndarray,
    data: Data,
    seed: int,
) -> xr.Dataset:
    """Each draw comes from one model. Observed sites go by their names in the first model."""
    observed = {key: list(map(str, get_group(fit, "observed_data"))) for key, fit in fits.items()}
    first = next(iter(observed.values()))
    own_names = {
        key: {} if set(own) == set(first) else dict(zip(first, own, strict=False))
        for key, own in observed.items()
    }

    def predict_sites(key: str, shapes: Mapping[str, tuple]) -> dict[str, np.ndarray]:
        model = _ExpandSites(models[key], {own_names[key].get(k, k): v for k, v in shapes.items()})
        common = {own: name for name, own in own_names[key].items()}
        found = predict(fits[key], model, data, seed=seed)
        return {common.get(str(k), str(k)): v.values for k, v in found.items()}

    parts = {key: predict_sites(key, {}) for key in models}
    # A model without covariates draws one value where the others draw one for each row.
    largest_shapes = {
        name: max((part[name].shape[2:] for part in parts.values()), key=len)
        for name in first
        if all(name in part for part in parts.values())
    }
    for key, part in parts.items():
        if any(part[name].shape[2:] != shape for name, shape in largest_shapes.items()):
            parts[key] = predict_sites(key, largest_shapes)
    sizes = next(iter(fits.values())).posterior.sizes
    rng = np.random.default_rng(seed)
    indices = rng.choice(len(parts), (sizes["chain"], sizes["draw"]), p=probabilities)
    mixed = {}
    for name, values in next(iter(parts.values())).items():
        if all(name in part and part[name].shape == values.shape for part in parts.values()):
            stacked = np.stack([part[name] for part in parts.values()])
            mixed[name] = stacked[(indices, *np.indices(indices.shape))]
    check_names(mixed, ["model"])
    labels = pd.Index(list(models), tupleize_cols=False).to_numpy()
    return as_dataset(mixed | {"model": labels[indices]})
