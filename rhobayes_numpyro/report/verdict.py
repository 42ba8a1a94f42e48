"""A comparison in plain words."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..contamination.constants import FLAG_PROBABILITY
from ..results.container import RHO_GROUP, Fit, get_group
from .outliers import outliers
from .table import MAX_ELEMENTS, get_scalar_draws

MIN_SHIFT = 0.5  # posterior standard deviations
_MAX_NAMED = 5


def _join_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def _get_names(rows: pd.DataFrame) -> list[str]:
    return [f"{site}[{label}]" for site, label in zip(rows["site"], rows["label"], strict=True)]


def _estimate_shifts(fit: Fit, flagged: pd.DataFrame, draws: np.ndarray) -> np.ndarray:
    """cov(parameter, l_i): to first order, how far each observation would move the mean.

    It is +inf for an observation of zero density, which moves an ordinary fit however it must.
    """
    pointwise, shifts = get_group(fit, "log_likelihood"), np.zeros(len(flagged))
    for site, rows in flagged.groupby("site") if pointwise else ():
        count = int(np.clip(2**24 // np.prod(pointwise[site].shape[2:]), 16, 100))
        l, own = pointwise[site][0, :count].values, draws[0, :count]
        l = l.reshape(len(l), -1)[:, rows["index"]].astype(float)
        with np.errstate(invalid="ignore"):
            shifts[rows.index] = np.nan_to_num((own - own.mean()) @ (l - l.mean(0)), nan=np.inf)
    return shifts


def _describe_shifts(rho: Fit, table: pd.DataFrame, flagged: pd.DataFrame) -> list[str]:
    if table["shift"].isna().all():
        return ["The two fits share no parameter names, so nothing could be compared."]
    widened = np.abs(np.log(table["width_ratio"])) > np.log(1.5)
    moved = table[(table["shift"].abs() > MIN_SHIFT) | widened].sort_values(
        "shift", key=np.abs, ascending=False
    )
    if moved.empty:
        return [
            f"No conclusion moved: every mean is within {MIN_SHIFT} sd, and the intervals are alike."
        ]
    lines, draws = [f"{len(moved)} of {len(table)} parameters moved."], get_scalar_draws(rho)
    for name, row in moved.head(_MAX_NAMED).iterrows():
        line = (
            f"{name}: {row.standard_mean:.3g} under the standard fit, "
            f"{row.rho_mean:.3g} under ρ ({abs(row['shift']):.1f} sd apart)"
        )
        signs = [np.sign(row[f"{k}_low"]) + np.sign(row[f"{k}_high"]) for k in ("standard", "rho")]
        if signs[0] != signs[1]:
            words = {2: "positive", 0: "of uncertain sign", -2: "negative"}
            line += f"; it was {words.get(signs[0], words[0])} and is now {words.get(signs[1], words[0])}"
        shifts = _estimate_shifts(rho, flagged, draws[str(name)] * np.sign(row["shift"]))
        if (influential := [i for i in np.argsort(-shifts) if shifts[i] > 0]) and abs(
            row["shift"]
        ) > MIN_SHIFT:
            line += f"; pulled by {_join_names(_get_names(flagged.iloc[influential]))}"
        lines.append(line + ".")
    return lines


def _describe_convergence(name: str, fit: Fit, table: pd.DataFrame, prefix: str) -> list[str]:
    r_hat, ess, divergences = (
        table[f"{prefix}_r_hat"].max(),
        table[f"{prefix}_ess"].min(),
        table[f"{prefix}_divergences"].max(),
    )
    total = fit.posterior.sizes["chain"] * fit.posterior.sizes["draw"]
    summary = "one chain" if np.isnan(r_hat) else f"R-hat {r_hat:.3f}"
    summary += f", effective sample size {ess:.0f}, {divergences:.0f} divergences"
    if "sup_gap" in fit.posterior.attrs:
        summary += f", supremum gap {fit.posterior.attrs['sup_gap']:.3f}"
    attrs = fit.posterior.attrs
    diagnoses = attrs.get("diagnosis", "").splitlines()
    warnings = [line for line in attrs.get("warnings", "").splitlines() if line not in diagnoses]
    if r_hat > 1.01 or ess < 400 or divergences > 0.01 * total:
        return [
            f"The {name} run has not converged ({summary}): draw more, or reparameterise.",
            *warnings,
        ]
    return [
        f"The {name} run converged{', but read its warning' * bool(warnings)} ({summary}).",
        *warnings,
    ]


def _list_omissions(fit: Fit, table: pd.DataFrame) -> list[str]:
    """The observed sites that did not take part, and the sites that are not in the table."""
    lines = []
    if ordinary := fit.posterior.attrs.get("ordinary_sites", "").splitlines():
        lines.append(
            f"Not protected, since they keep their ordinary likelihood: {_join_names(ordinary)}."
        )
    omitted = [
        site
        for site in map(str, get_group(fit, "posterior"))
        if site not in table.index and not table.index.str.startswith(f"{site}[").any()
    ]
    if omitted:
        reason = f"constant or of over {MAX_ELEMENTS:,} elements"
        lines.append(f"Left out of the table, as {reason}: {_join_names(omitted)}.")
    return lines


def describe_comparison(
    rho: Fit, standard: Fit | None, table: pd.DataFrame, reason: str
) -> list[str]:
    """What moved, which observations moved it, what was estimated, and whether the runs converged."""
    influential_rows, lines = pd.DataFrame(columns=["site", "index", "label"]), []
    if get_group(rho, RHO_GROUP):
        outlier_summary = outliers(rho)
        flagged = outlier_summary[outlier_summary.probability > FLAG_PROBABILITY].reset_index(
            drop=True
        )
        # The bounded terms also limit the pull of observations that fall short of being outliers.
        influential_rows = (
            flagged if len(flagged) else outlier_summary.head(3).reset_index(drop=True)
        )
        listing = (
            f": {_join_names(_get_names(flagged.head(1000)))}" if 0 < len(flagged) <= 1000 else ""
        )
        lines.append(
            f"{len(flagged)} of {len(outlier_summary)} observations look like outliers{listing}."
        )
    lines += rho.posterior.attrs.get("diagnosis", "").splitlines()
    if (inflation := rho.posterior.attrs.get("sd_inflation", 1)) >= 1.1:
        lines.append(
            "Outliers border on the other rows, and another sample would divide them differently. "
            f"The ρ intervals include that doubt, which widens them by up to {inflation:.1f} times."
        )
    lines += _list_omissions(rho, table)
    if standard is None:
        return [reason, *lines, *_describe_convergence("ρ", rho, table, "rho")]
    lines = (
        _describe_shifts(rho, table, influential_rows)
        + lines
        + _describe_convergence("ρ", rho, table, "rho")
    )
    return lines + (
        _describe_convergence("standard", standard, table, "standard")
        if table["shift"].notna().any()
        else []
    )
