"""The boundary with ArviZ."""

from typing import Any

import arviz as az
import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from ..errors import ModelError
from .labels import get_stored_name

FORMAT_VERSION = 1
RHO_GROUP = "rho"  # holds each site's floor and outlier probabilities

Fit = Any  # an xarray.DataTree, whose groups are dynamic attributes


def make_container(groups: dict[str, Any], attrs: dict[str, Any]) -> Fit:
    for name in ("posterior", "sample_stats"):
        groups[name].attrs.update(attrs)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})


def get_group(fit: Fit, name: str) -> xr.Dataset:
    """One group of a fit; an empty one if it has none of that name."""
    if not isinstance(fit, xr.DataTree) or "posterior" not in fit.children:
        raise ModelError(f"Expected a fit with a posterior group; got {type(fit).__name__}.")
    version = fit.posterior.attrs.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ModelError(
            f"This fit has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade rhobayes_numpyro."
        )
    return fit[name].to_dataset() if name in fit.children else xr.Dataset()


def as_fit(fit: Any) -> Fit:
    """An ArviZ object as it is, or the draws of a NumPyro `MCMC` as one."""
    if isinstance(fit, MCMC):
        if fit.last_state is None:
            raise ModelError("This MCMC has no draws. Call its run method first.")
        return az.from_numpyro(fit, log_likelihood=False)
    get_group(fit, "posterior")
    return fit


def get_flat_draws(fit: Fit, names: list[str]) -> dict[str, np.ndarray]:
    """The draws of these sites, with chains joined."""
    posterior = get_group(as_fit(fit), "posterior")
    if missing := [name for name in names if get_stored_name(name) not in posterior]:
        raise ModelError(
            f"The fit has no draws of {missing}. Pass the model that it was made with."
        )
    arrays = {name: posterior[get_stored_name(name)] for name in names}
    return {name: array.values.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
