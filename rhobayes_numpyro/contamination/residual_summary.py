"""The residuals of a solution, with the quantities that they may depend on."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..model.parameters import SiteParameters
from ..optimization.likelihood import Evaluation
from .observations import Observations
from .residuals import compute_residuals

_LOCATION_NAMES = ("loc", "mean", "logits", "probs", "rate", "scale", "concentration1")


class SiteResiduals(NamedTuple):
    """One site's quantile residuals `z`, which are NaN at a gate's zeros.

    Unless `is_signed`, they are positive. `fitted` is monotone in the predicted value, and
    `covariates` are by the name of their coefficient.
    """

    z: np.ndarray
    is_signed: bool
    distribution: str
    fitted: np.ndarray | None
    covariates: dict[str, np.ndarray]


def _draw_within(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A standard Normal value in each interval, by way of the nearer tail."""
    sign, u = np.where(low + high > 0, -1, 1), np.random.default_rng(0).random(len(low))
    start, end = (special.log_ndtr(sign * z) for z in (low, high))
    return sign * special.ndtri_exp(np.logaddexp(np.log(u) + start, np.log1p(-u) + end))


def _find_fitted(parameters: SiteParameters, size: int) -> np.ndarray | None:
    arrays = (parameters.arrays.get(name) for name in _LOCATION_NAMES)
    return next((v[0] for v in arrays if v is not None and v.shape == (1, size)), None)


@np.errstate(all="ignore")
def summarize_residuals(
    observations: Observations,
    evaluation: Evaluation,
    covariates: dict[str, np.ndarray] | None = None,
    nearest: np.ndarray | None = None,
) -> tuple[SiteResiduals, ...]:
    """At one θ. A count, or a rounded or censored value, has a random z within its interval.

    Each interval is first shifted so that its point nearest to zero is `nearest`, if that is given.
    """
    sites = [
        site._replace(is_censored_one_side=np.zeros_like(site.is_censored_one_side))
        for site in observations.sites
    ]
    residuals = compute_residuals(observations._replace(sites=sites), evaluation)
    (low,), (high,), (z,) = residuals.low, residuals.high, residuals.get_nearest_z()
    shift = 0 if nearest is None else np.nan_to_num(nearest - z, posinf=0, neginf=0)
    is_wide = (high - low > 1e-3) & (np.abs(z) < 100)
    z[is_wide] = _draw_within(low[is_wide], high[is_wide])
    z = np.where((low == 0) & (high == 0), np.nan, z + shift)
    return tuple(
        SiteResiduals(
            z[site.rows],
            site.family is not None,
            parameters.distribution.__name__,
            _find_fitted(parameters, len(site.values)),
            {name: u[site.rows] for name, u in (covariates or {}).items()},
        )
        for site, parameters in zip(sites, evaluation.sites, strict=True)
    )
