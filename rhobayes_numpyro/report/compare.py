"""Fit a model both ways."""

from collections.abc import Callable
from typing import Any

from numpyro.infer import MCMC

from ..errors import ModelError
from ..inference.sample import sample
from ..results.container import Fit, as_fit
from ..settings import Rho, require_rho
from .comparison import Comparison


def compare(
    model: Callable | Fit | MCMC,
    data: Any = None,
    *,
    rho: bool | Rho | Fit | MCMC = True,
    standard: Fit | MCMC | None = None,
    **options: Any,
) -> Comparison:
    """The ρ-posterior beside the ordinary one.

    `compare(model, data)` fits both, and `compare(rho_fit, standard_fit)` needs no model. A fit is
    an ArviZ object or a NumPyro `MCMC` that has run.

    Parameters
    ----------
    model
        A NumPyro model, or the ρ fit.
    data
        As for `sample`, or the standard fit.
    rho
        Settings, or a fit that you already have.
    standard
        A fit that you already have, such as a Student-t one.
    options
        Passed to `sample`.

    Returns
    -------
    Comparison
        A table, a verdict in words and a plot.

    Raises
    ------
    ModelError
        As for `sample`. If only the ordinary fit fails, the verdict says why.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> report = rb.compare(model, {"y": NEWCOMB}, progress_bar=False)
    >>> report.table.loc["sigma", ["rho_mean", "standard_mean"]].round().tolist()
    [5.0, 11.0]
    """
    if not callable(model):
        other = data if standard is None else standard
        return Comparison(
            as_fit(model), None if other is None else as_fit(other), "No standard fit was given."
        )
    standard = None if standard is None else as_fit(standard)
    if isinstance(rho, bool | Rho):
        rho = sample(model, data, rho=require_rho(rho, "compare"), **options)
    try:
        standard = sample(model, data, rho=False, **options) if standard is None else standard
    except ModelError as error:
        return Comparison(as_fit(rho), None, str(error))
    return Comparison(as_fit(rho), standard)
