"""Predictions for new data, and scores on held-out data."""

from collections.abc import Callable, Mapping

import numpy as np
import xarray as xr

from ..errors import ModelError
from ..model.data import Data
from ..model.layout import Latent
from ..model.predictive import count_values, draw_predictive, read_predictor
from ..numerics.arrays import draw_key
from ..validation import check_count, require_memory
from .container import Fit, as_fit, get_flat_draws, get_group
from .labels import SAMPLE_DIMS, check_names, get_default_dims, get_stored_name


def predict(fit: Fit, model: Callable, data: Data = None, *, seed: int = 0) -> xr.Dataset:
    """Posterior predictive draws of the observed and deterministic sites, for any covariates.

    They come from the model itself, so they hold no outliers.

    Parameters
    ----------
    fit
        The result of `sample` or `variational`.
    model
        The model that was fitted.
    data
        As for `sample`. Observed values may be None.
    seed
        The seed of the random number generator.

    Returns
    -------
    xarray.Dataset
        By site, the draws for each draw of the fit.

    Raises
    ------
    ModelError
        If the fit lacks the model's latent sites, or has them in other shapes.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
    >>> rb.predict(fit, model, {"y": None}).y.shape
    (4, 1000)
    """
    check_count("seed", seed, 0)
    fit = as_fit(fit)
    predictor = read_predictor(model, data)
    fitted = set(get_group(fit, "posterior")) - set(get_group(fit, "observed_data"))
    latent = {
        s.name: s.shape
        for s in predictor.sites
        if isinstance(s, Latent) and get_stored_name(s.name) in fitted
    }
    draws = get_flat_draws(fit, [name for name in latent if not name.endswith("_unobserved")])
    if not draws:
        raise ModelError(
            "The fit has none of this model's latent sites. Pass the model that it was made with."
        )
    for name, values in draws.items():
        if values.shape[1:] != latent[name]:
            raise ModelError(
                f"Site '{name}' has shape {values.shape[1:]} in the fit and {latent[name]} on these "
                "data. Keep the number of groups and columns as it was in the fit."
            )
    shape = fit.posterior.sizes["chain"], fit.posterior.sizes["draw"]
    size = 8.0 * np.prod(shape) * count_values(predictor)
    require_memory(
        size, "These predictions", "Predict for fewer rows, or thin the fit with .isel(draw=...)."
    )
    found = draw_predictive(predictor, draws, draw_key(np.random.default_rng(seed)))
    return as_dataset({k: v.reshape(shape + v.shape[1:]) for k, v in found.items()})


def as_dataset(draws: Mapping[str, np.ndarray]) -> xr.Dataset:
    """Arrays whose leading axes are chain and draw."""
    dims = {name: [*SAMPLE_DIMS, *get_default_dims(name, v.ndim - 2)] for name, v in draws.items()}
    check_names(draws, (dim for names in dims.values() for dim in names))
    return xr.Dataset({get_stored_name(name): (dims[name], v) for name, v in draws.items()})
