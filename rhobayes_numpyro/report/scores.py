"""Scores of fits on held-out data."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
import pandas as pd

from ..contrast import clip_log_density
from ..errors import ModelError
from ..model.consistency import check_same_observations, select_parameter_values
from ..model.data import Data
from ..model.program import Model
from ..model.reader import read_model
from ..numerics.compilation import jit_program
from ..results.container import Fit, get_flat_draws

_FLOOR_OFFSET = 4.5  # of the held-out floor below the median: a Normal residual of about 3 sd


@jit_program
def _compute_log_predictive(model: Model, draws: dict) -> jax.Array:
    def add(total: jax.Array, values: dict) -> tuple[jax.Array, None]:
        return jax.numpy.logaddexp(
            total, clip_log_density(model.compute_pointwise_at(values))
        ), None

    start, count = (
        jax.numpy.full(model.layout.observation_count, -np.inf),
        len(next(iter(draws.values()))),
    )
    return jax.lax.scan(add, start, draws)[0] - np.log(count)


def held_out(
    fits: Mapping[str, Fit], model: Callable | Mapping[str, Callable], data: Data
) -> pd.DataFrame:
    """Score fits on new data. A row with a weight counts as that many rows.

    Parameters
    ----------
    fits
        A dict from name to fit.
    model
        One model, or a dict with the keys of `fits`.
    data
        The held-out data, as for `sample`.

    Returns
    -------
    pandas.DataFrame
        The best fit comes first. `score` is the mean of log(p + δ), where p is an observation's
        predictive density and the floor δ is shared by all fits, so no observation can cost much.
        `difference` is from the best fit, with its standard `error`. `log_score` is the usual mean
        of log p, which one outlier can dominate.

    Raises
    ------
    ModelError
        If a fit lacks its model's parameters, or the models do not observe the same values.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
    >>> list(rb.held_out({"rho": fit}, model, {"y": [25, 31, 28]}).columns)
    ['score', 'difference', 'error', 'log_score']
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError(f"fits must be a dict from name to fit; got {type(fits).__name__}.")
    models = model if isinstance(model, Mapping) else dict.fromkeys(fits, model)
    if missing := [name for name in fits if name not in models]:
        raise ModelError(
            f"model has no entry for the fits {missing}. Give one for each fit, or one model."
        )
    model_data_by_name = {name: read_model(models[name], data, robust=False) for name in fits}
    check_same_observations(model_data_by_name)
    rows = {}
    for name, fit in fits.items():
        model_data = model_data_by_name[name]
        draws = get_flat_draws(fit, [p.name for p in model_data.layout.parameters])
        rows[name] = np.asarray(
            _compute_log_predictive(
                model_data.model, select_parameter_values(model_data, draws, "the fit", 1)
            ),
            float,
        )
    l, log_floor, active = (
        np.array(list(rows.values())),
        np.empty(len(model_data.weights)),
        model_data.is_active,
    )
    weights = model_data.weights.astype(float)
    for _, site_slice in model_data.layout.slices:
        if (counted := active[site_slice]).any():
            best, counts = l[:, site_slice].max(0)[counted], weights[site_slice][counted]
            log_floor[site_slice] = (
                np.quantile(best, 0.5, weights=counts, method="inverted_cdf") - _FLOOR_OFFSET
            )
    scores = np.logaddexp(l[:, active], log_floor[active])
    average = functools.partial(np.average, axis=1, weights=weights[active])
    differences = scores - scores[average(scores).argmax()]
    table = {
        "score": average(scores),
        "difference": average(differences),
        "error": np.sqrt(
            average((differences - average(differences)[:, None]) ** 2) / weights.sum()
        ),
        "log_score": average(np.where(l > -1e36, l, -np.inf)[:, active]),
    }
    return pd.DataFrame(table, list(rows)).sort_values("score", ascending=False)
