"""Figures. Each function returns a Matplotlib figure; `profile` and `sensitivity` fit the model."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from .inference.functions import estimate, statistic
from .model.data import Data
from .model.layout import name_element
from .model.reader import read_model
from .report.plots import (
    COLORS,
    bands,
    forest,
    make_panels,
    outliers,
    posteriors,
    select_parameters,
    sweep,
    with_plain_text,
)
from .report.residuals import residuals
from .report.sensitivity import sensitivity as tabulate_sensitivity
from .settings import Rho

__all__ = [
    "bands",
    "forest",
    "outliers",
    "posteriors",
    "profile",
    "residuals",
    "sensitivity",
    "sweep",
]


def sensitivity(
    model: Callable, data: Data = None, var_names: Sequence[str] | None = None, **options: Any
) -> Figure:
    """Run `rhobayes_numpyro.sensitivity`, and draw its table with `sweep`.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    var_names
        Sites or their elements. By default, the first 6.
    **options
        Passed to `rhobayes_numpyro.sensitivity`.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        As for `sample`, and if `var_names` names no parameter.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> options = {"betas": [2, 4], "floors": [1, 10], "progress_bar": False}
    >>> len(rb.plots.sensitivity(model, {"y": NEWCOMB}, ["mu"], **options).axes)
    2
    """
    return sweep(tabulate_sensitivity(model, data, **options), var_names)


@with_plain_text
def profile(
    model: Callable,
    data: Data = None,
    var_names: Sequence[str] | None = None,
    rho: bool | Rho = True,
    values: np.ndarray | Sequence | None = None,
) -> Figure:
    """Ψ along each parameter, with the others at the ρ-estimate.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    var_names
        Sites or their elements. By default, the first 6.
    rho
        True for the default ρ-posterior, or a `Rho`.
    values
        The x axis. By default it ends where Ψ is a third of the number of observations.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ModelError
        As for `estimate`, and if `var_names` names no parameter.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> rb.plots.profile(model, {"y": NEWCOMB}, ["mu"], values=[25, 28, 31]).axes[0].get_xlabel()
    'mu'
    """
    model_data, center, psi = (
        read_model(model, data),
        estimate(model, data, rho),
        statistic(model, data, rho),
    )
    center = {p.name: np.asarray(center[p.name], float) for p in model_data.layout.parameters}
    elements = {
        name_element(site, index): (site, index)
        for site, value in center.items()
        for index in np.ndindex(value.shape)
    }
    names = (
        list(elements)[:6] if var_names is None else select_parameters(list(elements), var_names)
    )
    figure, axes = make_panels(len(names), sharey=True)
    for axis, name in zip(axes, names, strict=True):
        site, index = elements[name]

        def compute_profile(xs: np.ndarray, site: str = site, index: tuple = index) -> np.ndarray:
            moved = np.repeat(center[site][None], len(xs), 0)
            moved[:, *index] = xs
            return np.array(jax.device_get([psi(center | {site: value}) for value in moved]))

        middle = center[site][index]
        if values is None:  # on each side, up to where Ψ is a third of n
            steps = np.geomspace(1e-5, 1e3, 40) * (abs(middle) or 1)

            def is_beyond_limit(x: float, compute_profile: Callable = compute_profile) -> bool:
                return compute_profile(np.array([x]))[0] > model_data.n / 3

            sides = middle - steps, middle + steps
            ends = [
                side[bisect.bisect_left(side[:-1], True, key=is_beyond_limit)] for side in sides
            ]
            radius = min(middle - ends[0], ends[1] - middle)
            xs = np.linspace(
                max(ends[0], middle - 4 * radius), min(ends[1], middle + 4 * radius), 121
            )
        else:
            xs = np.asarray(values, float)
        axis.plot(xs, compute_profile(xs), color=COLORS["ρ"])
        axis.axvline(middle, color="0.6", linewidth=0.8, linestyle=":")
        axis.set(xlabel=name, ylabel="Ψ(X, t)" * axis.get_subplotspec().is_first_col())
    return figure
