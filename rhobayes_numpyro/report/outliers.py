"""Which observations a fit set aside."""

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..results.container import RHO_GROUP, Fit, get_group


def outliers(fit: Fit) -> pd.DataFrame:
    """The outlier probability of each observation, the highest first.

    Parameters
    ----------
    fit
        The result of `sample` or `variational`.

    Returns
    -------
    pandas.DataFrame
        `index` is the 0-based, flat position in the `site`, and `label` its coordinate.
        `probability` is the posterior mean of δ / (t + δ). Masked observations are left out.

    Raises
    ------
    ModelError
        If the fit is of the ordinary posterior.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
    >>> sorted(NEWCOMB[i] for i in rb.outliers(fit)["index"][:2])
    [-44, -2]
    """
    outlier_summary, tables = get_group(fit, RHO_GROUP), []
    if not outlier_summary:
        raise ModelError(
            "This fit has no outlier probabilities. Pass one from sample(..., rho=True)."
        )
    for name, array in outlier_summary.items():
        if (site := str(name).removesuffix("_probability")) == name:
            continue
        axes = [array[dim].values for dim in array.dims]
        labels = (
            axes[0]
            if len(axes) == 1
            else pd.MultiIndex.from_product(axes).to_flat_index()
            if axes
            else site
        )
        columns = {
            "index": np.arange(array.size),
            "probability": array.values.ravel(),
            "label": labels,
        }
        tables.append(pd.DataFrame({"site": site, **columns}))
    table = pd.concat(tables).dropna(subset="probability")
    return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)
