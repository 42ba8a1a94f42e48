"""The floor log δ that each kind of background gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from ..errors import ModelError
from ..model.density import log_density
from ..model.layout import Observed
from ..model.reader import ModelData
from ..results.labels import get_stored_name
from ..settings import Background, Rho


def compute_fixed_floor(model_data: ModelData, rho: Rho) -> np.ndarray | None:
    """The floor of the user's own background; None if the background is not of that kind."""
    if rho.background_kind is not Background.FIXED:
        return None
    names = [get_stored_name(site.name) for site in model_data.layout.sites]
    backgrounds = (
        rho.background
        if isinstance(rho.background, Mapping)
        else dict.fromkeys(names, rho.background)
    )
    backgrounds = {get_stored_name(name): background for name, background in backgrounds.items()}
    if unknown := set(backgrounds) - set(names):
        raise ModelError(
            f"The background names {sorted(unknown)}, but the sites that take part are {names}."
        )
    floors = [
        _compute_site_floor(model_data, s, backgrounds.get(get_stored_name(s.name), 0.0), rho.share)
        for s in model_data.layout.sites
    ]
    return np.concatenate([log_floor.ravel() for log_floor in floors])


def _compute_site_floor(
    model_data: ModelData, site: Observed, background: Any, share: float
) -> np.ndarray:
    if isinstance(background, Distribution):
        log_floor = np.asarray(
            log_density(background, model_data.values[site.name]), float
        ) + np.log(share / (1 - share))
    else:
        with np.errstate(divide="ignore"):
            log_floor = np.log(np.asarray(background, float))
    try:
        return np.broadcast_to(np.nan_to_num(log_floor, nan=-np.inf, neginf=-np.inf), site.shape)
    except ValueError:
        raise ModelError(
            f"The background of site '{site.name}' gives densities of shape {log_floor.shape}. Give one "
            f"number, or one for each observation: shape {site.shape}."
        ) from None
