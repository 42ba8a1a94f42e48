"""Two fits side by side, in the terminal and in a notebook."""

import html
import textwrap
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..results.container import Fit
from . import plots
from .table import select_most_shifted, tabulate_comparison
from .verdict import describe_comparison

_MAX_ROWS = 12


class Comparison:
    """`table` has every figure for every parameter, and `verdict` is the summary in words.

    `standard` is None if the ordinary posterior could not be had; the verdict then says why.
    """

    def __init__(self, rho: Fit, standard: Fit | None, reason: str = "") -> None:
        self.rho, self.standard = rho, standard
        self.table = tabulate_comparison(rho, standard)
        self.verdict = "\n".join(describe_comparison(rho, standard, self.table, reason))

    def _abbreviate_table(self) -> tuple[pd.DataFrame, str]:
        rows, columns = self.table.loc[select_most_shifted(self.table, _MAX_ROWS)], {}
        runs = {"rho": "ρ"} | ({} if self.standard is None else {"standard": "standard"})
        for key, name in runs.items():
            columns[f"{name}: mean [95%]"] = _format_columns(
                rows, key, "{:.4g} [{:.4g}, {:.4g}]", "mean", "low", "high"
            )
        if self.standard is not None:
            for key, name in (
                ("shift", "shift/sd"),
                ("width_ratio", "width"),
                ("hellinger", "Hellinger"),
            ):
                columns[name] = [f"{value:.2f}" for value in rows[key]]
        for name, column, format_string in (("R-hat", "r_hat", "{:.2f}"), ("ESS", "ess", "{:.0f}")):
            parts = [_format_columns(rows, key, format_string, column) for key in runs]
            columns[name] = ["/".join(cells) for cells in zip(*parts, strict=True)]
        note = f"The {len(rows)} of {len(self.table)} parameters that moved most; .table has all."
        return pd.DataFrame(columns, list(rows.index)), note * (len(rows) < len(self.table))

    def __repr__(self) -> str:
        table, note = self._abbreviate_table()
        lines = [
            textwrap.fill(line, 100, subsequent_indent="  ") for line in self.verdict.splitlines()
        ]
        return "\n".join([table.to_string(), *([note] if note else []), "", *lines])

    def _repr_html_(self) -> str:
        table, note = self._abbreviate_table()
        items = "".join(
            f"<li>{html.escape(line)}</li>" for line in [note, *self.verdict.splitlines()] if line
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{table.to_html(border=0)}<ul>{items}</ul></div>'

    def plot(self, **options: Any) -> Figure:
        """The overlaid posteriors; see `plots.posteriors`."""
        return plots.posteriors(self, **options)


def _format_columns(rows: pd.DataFrame, run: str, format_string: str, *columns: str) -> list[str]:
    values = rows[[f"{run}_{column}" for column in columns]]
    return ["–" if pd.isna(row[0]) else format_string.format(*row) for row in values.to_numpy()]
