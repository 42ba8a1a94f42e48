"""Flag sites that have no `infer` argument."""

from numpyro import handlers


def robust(take_part: bool = True) -> handlers.infer_config:
    """A context in which every site has `infer={"rho": take_part}`, factors included.

    Parameters
    ----------
    take_part
        Whether those sites enter Ψ, or keep their ordinary likelihood.

    Returns
    -------
    numpyro.handlers.infer_config
        A context manager, for use inside a model.

    Examples
    --------
    >>> import numpyro
    >>> with numpyro.handlers.trace() as trace, robust(False):
    ...     numpyro.factor("penalty", -1.0)
    >>> trace["penalty"]["infer"]["rho"]
    False
    """
    return handlers.infer_config(config_fn=lambda site: {"rho": take_part})
