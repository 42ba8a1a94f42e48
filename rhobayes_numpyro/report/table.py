"""Summaries of a fit, one row for each scalar parameter."""

import itertools

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from ..model.layout import name_element
from ..results.container import Fit, get_group

MAX_ELEMENTS = 2000  # a larger site is a fitted value for each observation, not a parameter


def get_scalar_draws(fit: Fit) -> dict[str, np.ndarray]:
    """The (chain, draw) values of each element of each site, by a name like "b[x1]"."""
    columns = {}
    for name, array in get_group(fit, "posterior").items():
        if np.prod(array.shape[2:]) > MAX_ELEMENTS:
            continue
        values = array.values.reshape(*array.shape[:2], -1)
        labels = itertools.product(*(array[dim].values for dim in array.dims[2:]))
        for i, label in enumerate(labels):
            key = name_element(str(name), label)
            columns[f"{name}[{i}]" if key in columns else key] = values[..., i].astype(float)
    return columns


# `arviz_stats.summary` adds columns that are not shown, and takes 1.7 times as long.
def summarize_fit(fit: Fit) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Means, 95% intervals and convergence diagnostics, and the draws behind them."""
    columns = {
        name: v for name, v in get_scalar_draws(fit).items() if np.ptp(v) != 0
    } or get_scalar_draws(fit)
    draws = np.stack(list(columns.values()))
    low, high = array_stats.eti(draws.reshape(len(draws), -1), 0.95).T
    stats = get_group(fit, "sample_stats")
    table = {
        "mean": draws.mean((1, 2)),
        "sd": draws.std((1, 2)),
        "low": low,
        "high": high,
        "r_hat": array_stats.rhat(draws) if draws.shape[1] > 1 else np.nan,
        "ess": array_stats.ess(draws),
        "divergences": int(stats["diverging"].sum()) if "diverging" in stats else 0,
    }
    return pd.DataFrame(table, pd.Index(list(columns), name="parameter")), columns


def _compute_marginal_hellinger(a: np.ndarray, b: np.ndarray) -> float:
    """On 24 bins of equal pooled mass. Identical posteriors give about 0.04 from 4,000 draws each."""
    cuts = np.unique(np.quantile(np.r_[a.ravel(), b.ravel()], np.arange(1, 24) / 24))
    p, q = (
        np.bincount(np.searchsorted(cuts, v.ravel()), minlength=len(cuts) + 1) / v.size
        for v in (a, b)
    )
    return float(np.sqrt(max(1 - np.sqrt(p * q).sum(), 0)))


def tabulate_comparison(rho: Fit, standard: Fit | None) -> pd.DataFrame:
    """`shift` is the standard mean less the ρ one, in ρ-posterior sds; `width_ratio` is ρ over standard."""
    rho_summary, rho_draws = summarize_fit(rho)
    standard_summary, standard_draws = (
        (rho_summary * np.nan, {}) if standard is None else summarize_fit(standard)
    )
    standard_summary = standard_summary.reindex(rho_summary.index)
    table = rho_summary.add_prefix("rho_").join(standard_summary.add_prefix("standard_"))
    table["shift"] = (standard_summary["mean"] - rho_summary["mean"]) / rho_summary["sd"]
    table["width_ratio"] = (rho_summary["high"] - rho_summary["low"]) / (
        standard_summary["high"] - standard_summary["low"]
    )
    table["hellinger"] = [
        _compute_marginal_hellinger(rho_draws[k], standard_draws[k])
        if k in standard_draws
        else np.nan
        for k in table.index
    ]
    return table


def select_most_shifted(table: pd.DataFrame, count: int) -> list[str]:
    """All parameters in their own order if there are few; else those with the largest shifts."""
    if len(table) > count:
        table = table.sort_values("shift", key=np.abs, ascending=False, kind="stable")
    return list(table.index[:count])
