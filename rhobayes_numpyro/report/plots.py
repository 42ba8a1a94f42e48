"""Figures of fits that already exist. Each function returns a Matplotlib figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from matplotlib.figure import Figure

from ..contamination.constants import FLAG_PROBABILITY
from ..errors import ModelError
from ..results.container import RHO_GROUP, Fit, get_group
from ..results.labels import get_stored_name
from .outliers import outliers as outlier_table
from .table import get_scalar_draws, select_most_shifted

if TYPE_CHECKING:
    from .comparison import Comparison

COLORS = {"ρ": "#0072B2", "standard": "#D55E00"}

# Users' names and labels are text, even where they hold dollar signs.
with_plain_text: Any = plt.rc_context({"text.parse_math": False})


def make_panels(count: int, columns: int = 3, **options: Any) -> tuple[Figure, list]:
    columns = min(count, columns)
    rows = -(-count // columns)
    size = max(3.3 * columns, 5), 0.6 + 2.4 * rows
    figure, axes = plt.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **options
    )
    for axis in axes.flat[count:]:
        axis.remove()
    for axis in axes.flat[:count]:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, list(axes.flat[:count])


def select_parameters(available: Sequence[str], requested: Sequence[str] | str) -> list[str]:
    """The scalar parameters that `requested` names, by element or by site."""
    chosen = []
    for name in [requested] if isinstance(requested, str) else requested:
        found = [k for k in available if k == name or k.startswith(f"{name}[")]
        if not found:
            raise ModelError(f"There is no parameter '{name}'. Choose from {list(available)[:20]}.")
        chosen += found
    return chosen


def as_site_column(x: np.ndarray | Sequence, site: str, row_count: int) -> np.ndarray:
    """`x` as a flat array, which must have a value for each row of `site`."""
    if len(x := np.ravel(x)) != row_count:
        raise ModelError(
            f"x has {len(x)} values, and site '{site}' has {row_count}. Give one for each."
        )
    return x


def _select_names(
    report: "Comparison", var_names: Sequence[str] | None, max_count: int
) -> list[str]:
    return (
        select_most_shifted(report.table, max_count)
        if var_names is None
        else select_parameters(list(report.table.index), var_names)
    )


def _get_fits(report: "Comparison") -> dict[str, Fit]:
    return {"ρ": report.rho} | ({} if report.standard is None else {"standard": report.standard})


@with_plain_text
def posteriors(report: "Comparison", var_names: Sequence[str] | None = None) -> Figure:
    """Both marginal posteriors, overlaid.

    Parameters
    ----------
    report
        The result of `compare`.
    var_names
        Sites or their elements. By default, up to 12 that moved most.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        If `var_names` names no parameter.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> report = rb.compare(model, {"y": NEWCOMB}, progress_bar=False)
    >>> [axis.get_title() for axis in rb.plots.posteriors(report).axes]
    ['mu', 'sigma']
    """
    names = _select_names(report, var_names, 12)
    figure, axes = make_panels(len(names))
    for label, fit in _get_fits(report).items():
        draws = get_scalar_draws(fit)
        for axis, name in zip(axes, names, strict=True):
            axis.set(title=name, yticks=[])
            axis.spines["left"].set_visible(False)
            if name in draws and np.ptp(draws[name]) > 0:
                x, density = array_stats.kde(draws[name].ravel(), bw="scott")[:2]
                axis.fill_between(x, density, color=COLORS[label], alpha=0.25, linewidth=0)
                axis.plot(x, density, color=COLORS[label], label=label)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    return figure


@with_plain_text
def forest(
    report: "Comparison", var_names: Sequence[str] | None = None, standardise: bool = False
) -> Figure:
    """The means and 95% intervals of both fits.

    Parameters
    ----------
    report
        The result of `compare`.
    var_names
        Sites or their elements. By default, up to 30 that moved most.
    standardise
        Whether to center and scale each parameter by its ρ-posterior.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        If `var_names` names no parameter.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> report = rb.compare(model, {"y": NEWCOMB}, progress_bar=False)
    >>> rb.plots.forest(report, ["mu"]).axes[0].get_xlabel()
    'Mean and 95% interval'
    """
    rows = report.table.loc[_select_names(report, var_names, 30)]
    figure, (axis,) = make_panels(1)
    figure.set_size_inches(6.5, 1.3 + 0.35 * len(rows))
    center, scale = (rows.rho_mean, rows.rho_sd) if standardise else (0, 1)
    for label, key, offset in (("ρ", "rho", -0.15), ("standard", "standard", 0.15))[
        : len(_get_fits(report))
    ]:
        mean, low, high = (
            (rows[f"{key}_{part}"] - center) / scale for part in ("mean", "low", "high")
        )
        axis.hlines(np.arange(len(rows)) + offset, low, high, color=COLORS[label])
        axis.plot(mean, np.arange(len(rows)) + offset, "o", color=COLORS[label], label=label)
    axis.axvline(0, color="0.7", linewidth=0.8, zorder=0)
    axis.set_yticks(range(len(rows)), rows.index, parse_math=False)
    unit = ", in sds from the ρ mean" if standardise else ""
    axis.set(xlabel=f"Mean and 95% interval{unit}", ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


@with_plain_text
def outliers(fit: Fit, most: int = 20) -> Figure:
    """The highest outlier probabilities, under the observations' own labels.

    Parameters
    ----------
    fit
        The result of `sample` or `variational`.
    most
        The number of observations to show.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        If the fit is of the ordinary posterior.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
    >>> rb.plots.outliers(fit).axes[0].get_title()
    '2 of 66 observations flagged'
    """
    table = outlier_table(fit)
    rows = table.head(most)
    labels = [
        f"{r.site}: {r.label}" if table.site.nunique() > 1 else str(r.label)
        for r in rows.itertuples()
    ]
    figure, (axis,) = make_panels(1)
    figure.set_size_inches(6, 1.2 + 0.22 * len(rows))
    colors = np.where(rows.probability > FLAG_PROBABILITY, COLORS["standard"], "0.5")
    axis.hlines(range(len(rows)), 0, rows.probability, colors=colors)
    axis.scatter(rows.probability, range(len(rows)), c=colors, clip_on=False, zorder=3)
    axis.axvline(FLAG_PROBABILITY, color="0.7", linewidth=0.8, linestyle=":")
    axis.set_yticks(range(len(rows)), labels, parse_math=False)
    axis.set(
        xlim=(-0.02, 1.02), ylim=(len(rows) - 0.5, -0.5), xlabel="Probability of being an outlier"
    )
    axis.set_title(
        f"{(table.probability > FLAG_PROBABILITY).sum()} of {len(table)} observations flagged"
    )
    return figure


@with_plain_text
def bands(
    report: "Comparison", x: np.ndarray | Sequence | None = None, site: str | None = None
) -> Figure:
    """The data with the 95% predictive bands of both fits.

    Parameters
    ----------
    report
        The result of `compare`.
    x
        A value for each observation. By default, the median prediction of the ρ fit.
    site
        The observed site. By default, the first.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        If a fit has no predictive draws of `site`, or `x` has another length.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> report = rb.compare(model, {"y": NEWCOMB}, progress_bar=False)
    >>> rb.plots.bands(report, range(66)).axes[0].get_ylabel()
    'y'
    """
    observed = get_group(report.rho, "observed_data")
    site = get_stored_name(site or next(map(str, observed), ""))
    limits = {}
    for label, fit in _get_fits(report).items():
        replicas = get_group(fit, "posterior_predictive")
        if site not in replicas:
            raise ModelError(
                f"The {label} fit has no posterior_predictive draws of site '{site}'. Fit it with sample."
            )
        count = int(np.clip(2**24 // observed[site].size, 40, 4000))
        draws = replicas[site][:, : count // replicas[site].shape[0]].values
        limits[label] = np.quantile(
            draws.reshape(-1, observed[site].size), [0.025, 0.5, 0.975], axis=0
        )
    y, name = (
        observed[site].values.ravel(),
        "Median prediction under ρ" if x is None else getattr(x, "name", None),
    )
    x = as_site_column(limits["ρ"][1] if x is None else x, site, len(y))
    figure, (axis,) = make_panels(1)
    figure.set_size_inches(6.5, 4.2)
    order = np.argsort(x)
    for label, (low, middle, high) in limits.items():
        axis.fill_between(
            x[order], low[order], high[order], color=COLORS[label], alpha=0.18, linewidth=0
        )
        axis.plot(x[order], middle[order], color=COLORS[label], label=label)
    outlier_summary = get_group(report.rho, RHO_GROUP)
    key = f"{site}_probability"
    flagged = (
        outlier_summary[key].values.ravel() > FLAG_PROBABILITY
        if key in outlier_summary and outlier_summary[key].size == len(y)
        else np.zeros(len(y), bool)
    )
    axis.plot(x[~flagged], y[~flagged], ".", color="0.2", label="data", rasterized=len(y) > 5000)
    axis.plot(x[flagged], y[flagged], "x", color="black", label="flagged")
    axis.set(xlabel=name or "x", ylabel=site)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    return figure


@with_plain_text
def sweep(table: pd.DataFrame, var_names: Sequence[str] | None = None) -> Figure:
    """Means and 95% intervals against β and against the floor.

    Parameters
    ----------
    table
        The result of `rhobayes_numpyro.sensitivity`.
    var_names
        Sites or their elements. By default, the first 6.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        If `var_names` names no parameter.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> table = rb.sensitivity(model, {"y": NEWCOMB}, [2, 4], [1, 10], progress_bar=False)
    >>> len(rb.plots.sweep(table, ["mu"]).axes)
    2
    """
    available = list(table.parameter.unique())
    names = available[:6] if var_names is None else select_parameters(available, var_names)
    figure, axes = make_panels(2 * len(names), 2, sharey="row")
    figure.set_size_inches(7.5, 0.6 + 1.7 * len(names))
    titles = {"beta": "β", "floor": "Multiple of the automatic floor"}
    for axis, (name, setting) in zip(axes, ((n, s) for n in names for s in titles), strict=True):
        rows = table[(table.parameter == name) & (table.setting == setting)]
        axis.vlines(range(len(rows)), rows.low, rows.high, color=COLORS["ρ"])
        axis.plot(range(len(rows)), rows["mean"], "o:", color=COLORS["ρ"])
        axis.set_xticks(range(len(rows)), [f"{v:g}" if v else "none" for v in rows.value])
        axis.set(
            ylabel=name if setting == "beta" else "", xlabel=titles[setting] * (name == names[-1])
        )
    return figure
