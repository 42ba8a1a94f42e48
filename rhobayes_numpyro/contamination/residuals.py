"""Quantile residuals z = Φ⁻¹(F(y | θ)) (Dunn and Smyth 1996), as intervals."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..model.parameters import SiteParameters
from ..optimization.likelihood import Evaluation
from .constants import CONSTANTS
from .events import project_events
from .families import compute_gamma_score
from .observations import RELATIVE_WIDTH, Observations, SiteValues, compute_quantile

_LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2
_MAX_SCORE = 1e50  # of a censored row, so that exp of its log-Jacobian is finite
_SHAPES = np.geomspace(0.5, 1e4, 200)
_UPPER_QUANTILE = 0.85  # the quantile of l that locates its maximum; outliers barely move it
_SPREADS = special.gammaincinv(_SHAPES, 0.75) - special.gammaincinv(_SHAPES, 1 - _UPPER_QUANTILE)


class Residuals(NamedTuple):
    """Each observation's z lies in (`low`, `high`], for each θ on the leading axis.

    A distribution H of z gives the observation the density (H(high) − H(low)) / exp(`log_width`).
    `l` is the model's log-density.
    """

    low: np.ndarray
    high: np.ndarray
    log_width: np.ndarray
    l: np.ndarray

    def get_nearest_z(self, z: np.ndarray | float = 0.0) -> np.ndarray:
        """The point of each interval that is nearest to `z`."""
        return np.clip(z, self.low, self.high)


def make_point_residuals(z: np.ndarray, log_jacobian: np.ndarray, l: np.ndarray) -> Residuals:
    """Residuals at `z`, where the log of dz/dy is `log_jacobian`."""
    width = RELATIVE_WIDTH * (1 + np.abs(z))
    return Residuals(z, z + width, np.log(width) - log_jacobian, l)


def _compute_from_family(site: SiteValues, parameters: SiteParameters, l: np.ndarray) -> Residuals:
    assert site.family
    lower, upper = site.family.support
    ends = []
    for y in (site.low, site.high):
        # The zero of a continuous site's gate is no outlier: its interval is empty.
        z = np.where(site.low == site.high, 0, np.where(y < lower, -np.inf, np.inf))
        z, is_inside = np.tile(z, (len(l), 1)), (z != 0) & (y >= lower) & (y < upper)
        rows = slice(None) if is_inside.all() else np.flatnonzero(is_inside)
        z[:, rows] = site.family.compute_normal_score(y[rows], parameters.take_rows(rows).arrays)
        ends.append(z)
    residuals = Residuals(ends[0], ends[1], np.broadcast_to(site.log_width, l.shape), l)
    if not site.is_censored_one_side.any():
        return residuals
    # The mass of H beyond a censoring limit would make every censored row a likely outlier, where
    # the errors are in the recorded values. Such a row has the odds of a value at its limit.
    z = residuals.get_nearest_z().clip(-_MAX_SCORE, _MAX_SCORE)
    limit = np.where(np.isinf(site.high), residuals.low, -residuals.high).clip(max=_MAX_SCORE)
    mills = special.erfcx(limit.clip(0) / 2**0.5) / 2
    log_mills = np.log(mills)
    log_jacobian = _LOG_ROOT_TWO_PI + np.where(limit > 0, log_mills, special.log_ndtr(-limit))
    points = make_point_residuals(z, log_jacobian, l)
    return Residuals(
        *(
            np.where(site.is_censored_one_side, *pair)
            for pair in zip(points, residuals, strict=True)
        )
    )


def _compute_from_density(site: SiteValues, l: np.ndarray, weights: np.ndarray) -> Residuals:
    """Unsigned residuals, if the surprisal max(l) − l has a Gamma distribution.

    It has for a Normal event of k values, with shape k / 2.
    """
    max_log_density = compute_quantile(l, weights, _UPPER_QUANTILE)
    max_log_density += special.gammaincinv(site.surprisal_shape, 1 - _UPPER_QUANTILE)
    surprisal = np.clip(max_log_density - l, 1e-9, 1e10)
    log_tail = special.log_ndtr(-compute_gamma_score(np.array(site.surprisal_shape), surprisal))
    z = -special.ndtri_exp(log_tail - np.log(2))
    log_jacobian = max_log_density - surprisal + z**2 / 2 + _LOG_ROOT_TWO_PI - np.log(2)
    # A widened shape is no extra dimension, so far outliers get the density of the plain shape.
    shapes = np.array([site.surprisal_shape, max(site.values.shape[1], 1) / 2])
    start = special.gammainccinv(site.surprisal_shape, 2 * special.ndtr(-CONSTANTS.tail_start))
    offsets = special.gammaincinv(shapes, 1 - _UPPER_QUANTILE) + special.gammaln(shapes)
    ratio, excess = (surprisal / start).clip(1), shapes[0] - shapes[1]
    log_jacobian += excess * np.log(ratio)
    log_jacobian += (excess * np.log(start) - offsets[0] + offsets[1]) * (1 - 1 / ratio)
    # A value of zero density has no residual, unless the site has no marginal density either.
    is_zero = np.isneginf(l) & (site.low < site.high)
    return make_point_residuals(np.where(is_zero, np.nan, z), log_jacobian, l)


def _compute_site(
    site: SiteValues, parameters: SiteParameters, l: np.ndarray, weights: np.ndarray
) -> Residuals:
    if site.family:
        return _compute_from_family(site, parameters, l)
    if site.direction is None:
        return _compute_from_density(site, l, weights)
    return make_point_residuals(*project_events(site.values, parameters, site.direction), l)


@np.errstate(all="ignore")
def compute_residuals(observations: Observations, evaluation: Evaluation) -> Residuals:
    l = np.fmax(evaluation.l / observations.temperature, -np.inf)
    parts = [
        _compute_site(site, parameters, l[:, site.rows], observations.weights[..., site.rows])
        for site, parameters in zip(observations.sites, evaluation.sites, strict=True)
    ]
    low, high, log_width, l = (np.concatenate(v, 1) for v in zip(*parts, strict=True))
    is_valid = low <= high
    if is_valid.all():
        return Residuals(low, high, log_width, l)
    low, high = (np.where(is_valid, z, np.inf) for z in (low, high))
    return Residuals(low, high, np.where(is_valid, log_width, 0), l)


def calibrate_surprisal(
    observations: Observations, l: np.ndarray, is_inlier: np.ndarray
) -> Observations:
    """Widen the surprisal of each site without a family, to the spread of `l` over its good rows."""
    sites, weights = [], observations.weights * is_inlier * np.isfinite(l)
    for site in observations.sites:
        own = l[site.rows] / observations.temperature
        low, high = (compute_quantile(own, weights[site.rows], q) for q in (0.25, _UPPER_QUANTILE))
        with np.errstate(invalid="ignore"):
            shape = np.interp(high - low, _SPREADS, _SHAPES).item()
        sites.append(site._replace(surprisal_shape=np.fmax(site.surprisal_shape, shape)))
    return observations._replace(sites=sites)
