"""The figure of a fit's quantile residuals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from ..contamination.constants import FLAG_PROBABILITY
from ..errors import ModelError
from ..results.container import RHO_GROUP, Fit, get_group
from ..results.labels import get_stored_name
from .plots import COLORS, as_site_column, make_panels, with_plain_text

_MAX_LINEAR = 40.0  # the largest |z| that a linear axis shows


def _compute_fitted(fit: Fit, site: str, size: int) -> np.ndarray | None:
    """The mean of each row's replicas, or None if the fit has no scalar ones."""
    replicas = get_group(fit, "posterior_predictive")
    if site not in replicas or np.prod(replicas[site].shape[2:]) != size:
        return None
    return (
        replicas[site][0, : int(np.clip(2**24 // size, 40, 1000))].values.reshape(-1, size).mean(0)
    )


@with_plain_text
def residuals(fit: Fit, x: np.ndarray | Sequence | None = None, site: str | None = None) -> Figure:
    """The quantile residuals of one site: a QQ plot, and against a covariate.

    They are standard Normal under the model. A site without a distribution function has their
    absolute values.

    Parameters
    ----------
    fit
        The result of `sample` or `variational`.
    x
        A value for each observation. By default the fitted values, or the row index if the site
        cannot be simulated.
    site
        The observed site. By default, the first.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        If the fit has no residuals of `site`, or `x` has another length.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
    >>> rb.plots.residuals(fit).axes[1].get_xlabel()
    'Fitted value'
    """
    outlier_summary = get_group(fit, RHO_GROUP)
    sites = [
        k.removesuffix("_residual") for k in map(str, outlier_summary) if k.endswith("_residual")
    ]
    if not sites:
        raise ModelError(
            "This fit has no residuals. Refit with sample(..., rho=True) in release 0.4 or later."
        )
    if (site := get_stored_name(site or sites[0])) not in sites:
        raise ModelError(f"Site '{site}' has no residuals. Choose from {sites}.")
    stored = outlier_summary[f"{site}_residual"]
    z, label = stored.values.ravel(), getattr(x, "name", None) or "x"
    if x is None:
        x = _compute_fitted(fit, site, len(z))
        x, label = (np.arange(len(z)), "Row index") if x is None else (x, "Fitted value")
    x = as_site_column(x, site, len(z))
    rows = np.flatnonzero(np.isfinite(z))
    rows = rows[np.argsort(z[rows])]
    is_flagged = outlier_summary[f"{site}_probability"].values.ravel()[rows] > FLAG_PROBABILITY
    reference = stats.norm if stored.attrs["signed"] else stats.halfnorm
    expected = reference.ppf((np.arange(len(rows)) + 0.5) / len(rows))

    figure, (left, right) = make_panels(2, sharey=True)
    figure.set_size_inches(8.5, 3.8)
    for axis, values in ((left, expected), (right, x[rows])):
        for name, marked, marker, color in (
            ("kept", ~is_flagged, ".", COLORS["ρ"]),
            ("flagged", is_flagged, "x", COLORS["standard"]),
        ):
            options = {"color": color, "label": name, "markersize": 4, "rasterized": len(z) > 5000}
            axis.plot(values[marked], z[rows][marked], marker, **options)
    left.plot(expected, expected, color="0.5", linewidth=0.8)
    right.axhline(0, color="0.5", linewidth=0.8)
    if np.abs(z[rows]).max(initial=0) > _MAX_LINEAR:
        left.set_yscale("asinh", linear_width=4)
        left.yaxis.set_major_formatter("{x:g}")
    left.set(xlabel="Quantile under the model", ylabel=f"Quantile residual of {site}")
    right.set(xlabel=label)
    if outside_count := np.isinf(z).sum():
        right.set_title(f"{outside_count} outside the support are not shown", fontsize="medium")
    figure.legend(
        *right.get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    return figure
