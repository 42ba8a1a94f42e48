"""Finite models: the posterior by enumeration (Baraud and Birgé 2020, sections 5.1 and 6.1)."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from ..errors import ModelError
from ..model.data import Data
from ..model.reader import read_model
from ..optimization.derivative_free import enumerate_thetas
from ..results.export import Exporter
from ..results.labels import check_names
from ..settings import Rho, as_rho
from ..supremum.prepared import PreparedTarget
from ..target import compute_terms
from .prepare import prepare_target


def enumerate_states(prepared: PreparedTarget) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every θ, with its Ψ and its unnormalised log-density."""
    thetas = enumerate_thetas(prepared.model_data)
    psi, log_prior = np.array([compute_terms(prepared.target, theta)[:2] for theta in thetas]).T
    return thetas, psi, prepared.target.combine_terms(psi, log_prior)


def exact(model: Callable, data: Data = None, rho: bool | Rho = True) -> pd.DataFrame:
    """The posterior of a model whose parameters all have finite supports, without sampling.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, False for the ordinary posterior, or a `Rho`.

    Returns
    -------
    pandas.DataFrame
        One row for each joint value: the latent and deterministic sites, `psi` (under a
        ρ-posterior) and `probability`.

    Raises
    ------
    ModelError
        As for `sample`, and if a parameter is continuous.

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist
    >>> import rhobayes_numpyro as rb
    >>> def model(y):
    ...     k = numpyro.sample("k", dist.DiscreteUniform(0, 4))
    ...     numpyro.sample("y", dist.Normal(k, 0.5), obs=y)
    >>> table = rb.exact(model, {"y": [2.1, 1.8, 2.4, 1.9, 2.0, 40.0]})
    >>> int(table.k[table.probability.idxmax()])
    2
    """
    rho_settings = as_rho(rho)
    model_data = read_model(model, data, rho_settings is not None)
    if not model_data.layout.has_finite_state_space:
        name = next(p.name for p in model_data.layout.parameters if not p.is_discrete)
        raise ModelError(f"Site '{name}' is continuous, so it cannot be enumerated. Use sample.")
    thetas, psi, log_density = enumerate_states(prepare_target(model_data, rho_settings))
    sites = Exporter(model_data, (1, len(thetas)), None, None).compute_arrays(
        thetas, np.random.default_rng(0)
    )["posterior"]
    table = pd.DataFrame({name: list(np.asarray(values)[0]) for name, values in sites.items()})
    extra = {} if rho_settings is None else {"psi": psi}
    check_names(sites, [*extra, "probability"])
    return table.assign(**extra, probability=special.softmax(log_density))
