"""How much the answer depends on β and on the background."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..inference.sample import sample
from ..model.data import Data
from ..results.container import RHO_GROUP, get_group
from ..settings import Rho, require_rho
from .table import summarize_fit


def sensitivity(
    model: Callable,
    data: Data = None,
    betas: Sequence[float] = (1, 2, 4, 8, 16),
    floors: Sequence[float] = (0, 1e-4, 1e-2, 1, 100),
    *,
    rho: bool | Rho = True,
    **options: Any,
) -> pd.DataFrame:
    """Refit with other values of β and other multiples of the floor.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    betas
        The values of β.
    floors
        The multiples; 0 is no background. If `rho` has no background, they are of the automatic
        floor.
    rho
        The settings that are not varied.
    options
        Passed to `sample`.

    Returns
    -------
    pandas.DataFrame
        One row for each `setting` ("beta" or "floor"), `value` and `parameter`, with its `mean`,
        `sd` and 95% interval.

    Raises
    ------
    ModelError
        If the model, the data or a setting cannot be fitted. The message gives the remedy.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> table = rb.sensitivity(model, {"y": NEWCOMB}, [2, 4], [], progress_bar=False)
    >>> table[table.parameter == "mu"]["mean"].round().tolist()
    [28.0, 28.0]
    """
    base = require_rho(rho, "sensitivity")
    default = sample(model, data, rho=base, **options)
    outlier_summary = get_group(default, RHO_GROUP)
    floor_by_site = {
        str(k).removesuffix("_log_floor"): np.exp(v.values.astype(float))
        for k, v in outlier_summary.items()
        if str(k).endswith("_log_floor")
    }
    runs: dict[tuple[str, float], Rho | None] = {
        ("beta", b): None if b == base.beta else dataclasses.replace(base, beta=b) for b in betas
    }
    for factor in floors:
        background = (
            {site: factor * values for site, values in floor_by_site.items()} if factor else None
        )
        is_base = factor == (base.background is not None)
        runs["floor", factor] = (
            None if is_base else dataclasses.replace(base, background=background)
        )
    tables = {
        key: summarize_fit(default if run is None else sample(model, data, rho=run, **options))[0]
        for key, run in runs.items()
    }
    return pd.concat(tables, names=["setting", "value"]).reset_index()
