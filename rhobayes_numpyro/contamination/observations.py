"""What is known of the observations before the model is fitted."""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

from ..errors import ModelError
from ..model.layout import Observed
from ..model.parameters import CENSORING, SiteParameters
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.survival import estimate_censoring_survival
from ..optimization.likelihood import split_rows
from .families import Family, find_family

RELATIVE_WIDTH = 1e-6  # of the interval that stands for an exact, continuous value
SUMMARY_ROW_COUNT = 1024  # about as many rows determine a quantile of large data


class SiteValues(NamedTuple):
    """Each observation lies in (`low`, `high`]. Without a `family`, only its log-density is used.

    `log_width` is the log of that interval's length for a density, and 0 for a probability; at a
    censored site it also has the log-probability that a good value there is not censored.
    `log_resolution` is the log of the smallest noise that the working precision resolves, and −inf
    for a probability. `surprisal_shape` calibrates a site without a family; see `residuals`. A Normal
    event has signed residuals along its `direction`, if that is set.
    """

    rows: slice
    family: Family | None
    low: np.ndarray
    high: np.ndarray
    log_width: np.ndarray
    is_censored_one_side: np.ndarray
    log_resolution: np.ndarray
    values: np.ndarray
    surprisal_shape: float
    direction: np.ndarray | None = None


class Observations(NamedTuple):
    """The flat observations of all sites.

    weights
        Those of the `ModelData`, but a value that fills over a quarter of a continuous site counts
        less, since a density could collapse onto it; `is_tied` says that there is one.
    median_distance
        From the site's median, in robust standard deviations on the unconstrained scale.
    log_marginal
        The log-density under a Cauchy distribution about that median.
    is_most_frequent
        Marks each site's most frequent value.
    binary_share
        The share of the observations that belong to sites with at most two common values.
    temperature
        τ, if the log-densities are τ times a log-likelihood.
    """

    sites: list[SiteValues]
    weights: np.ndarray
    median_distance: np.ndarray
    log_marginal: np.ndarray
    is_most_frequent: np.ndarray
    is_tied: bool
    binary_share: float
    temperature: float = 1.0

    def take_rows(self, rows: np.ndarray) -> "Observations":
        """The observations with these sorted indices."""

        def take[T: NamedTuple](record: T, indices: np.ndarray) -> T:
            fields = record._asdict().items()
            return record._replace(
                **{
                    k: v[indices]
                    for k, v in fields
                    if isinstance(v, np.ndarray) and k != "direction"
                }
            )

        parts = [site.rows for site in self.sites]
        sites = [
            take(site, own)._replace(
                rows=slice(*np.searchsorted(rows, [site_slice.start, site_slice.stop]))
            )
            for site, site_slice, own in zip(
                self.sites, parts, split_rows(rows, parts), strict=True
            )
        ]
        return take(self, rows)._replace(sites=sites)


def compute_quantile(
    values: np.ndarray, weights: np.ndarray, level: np.ndarray | float
) -> np.ndarray:
    """The weighted quantile along the last axis, which is kept. NaN values sort last."""
    counts = np.count_nonzero(weights, -1, keepdims=True)
    stride = np.min(counts, where=counts > 0, initial=weights.shape[-1]) // SUMMARY_ROW_COUNT + 1
    values, weights = np.broadcast_arrays(values[..., ::stride], weights[..., ::stride])
    order = np.argsort(values, -1)
    mass = np.take_along_axis(weights, order, -1).cumsum(-1)
    position = np.argmax(mass >= level * mass[..., -1:], -1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, position, -1), -1)


def standardize_robustly(
    values: np.ndarray, weights: np.ndarray, resolution: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Deviations from the median along the last axis, in robust standard deviations, and those.

    The scale is the median of the deviations above `resolution`, so that ties leave it positive.
    """
    weights = weights * np.isfinite(values)
    median = compute_quantile(values, weights, 0.5)
    deviation = values - median
    is_resolved = np.abs(deviation) > resolution
    scale = compute_quantile(np.abs(deviation), weights * is_resolved, 0.5) / stats.norm.ppf(0.75)
    scale = np.where(scale > resolution, scale, 1 + np.abs(median))
    return np.where(is_resolved | np.isnan(deviation), deviation / scale, 0), scale


def _read_limits(rows: np.ndarray, parameters: SiteParameters) -> tuple[np.ndarray, np.ndarray]:
    """The interval that censoring leaves for each value; an exact value is both of its ends."""
    flags = {k: v[0] > 0 for k, v in parameters.arrays.items() if k.endswith("censored")}
    is_left = flags.get("left_censored", False)
    is_right = flags.get("right_censored", False)
    if dist.LeftCensoredDistribution in parameters.wrappers:
        is_left = flags["censored"]
    if dist.RightCensoredDistribution in parameters.wrappers:
        is_right = flags["censored"]
    return np.where(is_left, -np.inf, rows[:, 0]), np.where(is_right, np.inf, rows[:, -1])


def _compute_log_uncensored(low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each exact value, the log-probability that censoring spares a good row there."""
    total = np.zeros(len(low))
    for values, is_censored in ((low, np.isinf(high)), (-high, np.isinf(low))):
        if is_censored.any():
            limits, survival = estimate_censoring_survival(values, is_censored, weights)
            total += np.log(survival[np.searchsorted(limits, values)])
    return np.where((low == high) & (weights > 0), total, 0)


def _describe_site(
    site: Observed, rows: np.ndarray, weights: np.ndarray, parameters: SiteParameters
) -> tuple[Family | None, tuple[np.ndarray, ...]]:
    """The site's family, and the arrays of its `SiteValues` followed by distance and log_marginal."""
    is_scalar = not site.event_shape or any(kind in CENSORING for kind in parameters.wrappers)
    family = find_family(parameters.distribution) if is_scalar else None
    if site.is_factor:
        zeros = np.zeros(len(rows))
        return None, (zeros, zeros, zeros, zeros > 0, zeros - np.inf, zeros, zeros - np.inf)
    low, high = _read_limits(rows, parameters)
    is_censored_one_side = np.isinf(low) | np.isinf(high)
    # The model's density omits this factor, and an error in a recorded value is not subject to it.
    log_uncensored = (
        _compute_log_uncensored(low, high, weights) if is_censored_one_side.any() else 0
    )
    columns = np.where(np.isinf(low), high, low)[None] if is_scalar else rows.T
    standardized, scale = standardize_robustly(columns, weights)
    lower, upper = family.support if family else (-np.inf, np.inf)
    # A gate's zero and a censored value are atoms of a continuous site. An outlier is not.
    is_atom = (low < high) * is_scalar | (low == 0) * bool(parameters.wrappers and lower == 0)
    if site.is_discrete:
        low, log_width = np.where(is_censored_one_side, low, low - 1), np.zeros(len(rows))
        log_resolution = log_width - np.inf
        ends = standardized - 0.5 / scale, standardized + 0.5 / scale
        product = ends[0] * ends[1] + 1
        angle = np.arctan2(1 / scale, product)  # arctan(b) − arctan(a), without cancellation
        log_marginal = np.log(angle / np.pi).sum(0)
    else:
        magnitude = (abs(standardized[0]) + 1) * scale[0]
        magnitude = magnitude.clip(max=abs(high - lower)).clip(max=abs(upper - high))
        magnitude[is_atom] = 0
        log_resolution = np.log(np.finfo(as_default_float(0).dtype).eps * magnitude)
        # A rounded value stands for its whole step, or a narrow cluster would gain by concentrating on it.
        levels = np.unique(high[(weights > 0) & ~is_atom])
        step = np.diff(levels).min() if 1 < len(levels) <= weights[~is_atom].sum() / 2 else 0
        width = np.clip(step, RELATIVE_WIDTH * magnitude, magnitude)
        low, high, log_width = (
            low - width / 2,
            high + width / 2,
            np.log(np.where(width > 0, width, 1)),
        )
        log_marginal = (stats.cauchy.logpdf(standardized) - np.log(scale)).sum(0)
        log_marginal[is_atom] = -np.inf
    if lower == 0:
        free = (
            special.logit(columns)
            if upper == 1 and not site.is_discrete
            else np.log(columns + site.is_discrete)
        )
        standardized = np.where(is_atom & (low == 0), 0, standardize_robustly(free, weights)[0])
    distance = (standardized**2).mean(0) ** 0.5
    distance[np.isnan(distance)] = np.inf
    return family, (
        low,
        high,
        log_width + log_uncensored,
        is_censored_one_side,
        log_resolution,
        distance,
        log_marginal,
    )


@np.errstate(all="ignore")
def describe_observations(model_data: ModelData, parameters: list[SiteParameters]) -> Observations:
    """`parameters` may be at any θ; only their classes and censoring indicators are read."""
    sites, weights, is_tied, binary_share = [], model_data.weights.astype(float), False, 0.0
    distance, log_marginal = np.zeros((2, len(weights)))
    is_most_frequent = np.zeros(len(weights), bool)
    for (site, site_slice), own in zip(model_data.layout.slices, parameters, strict=True):
        rows = model_data.get_rows(site).astype(float)
        rows[np.isnan(rows)] = 0.5  # a masked row, whose terms must be finite to have no weight
        family, (*limits, distance[site_slice], log_marginal[site_slice]) = _describe_site(
            site, rows, weights[site_slice], own
        )
        size = max(rows.shape[1], 1)
        sites.append(
            SiteValues._make(
                (
                    site_slice,
                    None if model_data.has_parameter_dependent_support else family,
                    *limits,
                    rows,
                    size / 2,
                    None,
                )
            )
        )
        if rows.shape[1] != 1 or not (total := weights[site_slice].sum()):
            continue
        inverse = np.unique(rows, return_inverse=True)[1].ravel()
        counts = np.bincount(inverse, weights[site_slice])
        is_most_frequent[site_slice] = inverse == counts.argmax()
        binary_share += (
            site.is_discrete * np.sort(counts)[-2:].sum() ** 2 / total / model_data.weights.sum()
        )
        if not (site.is_discrete or own.wrappers) and max(total / 4, 2) < counts.max() < total:
            allowed = max(np.sort(counts)[-2], (total - counts.max()) / 16)
            weights[site_slice][is_most_frequent[site_slice]] *= min(allowed / counts.max(), 1)
            is_tied |= bool(allowed < counts.max())
    return Observations(
        sites, weights, distance, log_marginal, is_most_frequent, is_tied, binary_share
    )


def check_nonzero_noise(model_data: ModelData, observations: Observations, l: np.ndarray) -> None:
    """Refuse a fit whose log-densities `l` put the noise at the rounding error of the data."""
    for (site, site_slice), values in zip(
        model_data.layout.slices, observations.sites, strict=True
    ):
        weights = observations.weights[site_slice] * np.isfinite(values.log_resolution)
        if (
            weights.any()
            and compute_quantile(l[site_slice] + values.log_resolution, weights, 0.5) > -5
        ):
            raise ModelError(
                f"Site '{site.name}' has no noise: the model fits most of its values exactly, so the "
                "residuals are zero and nothing can be an outlier by their scale. Fix the noise scale "
                "in the model, or call numpyro.enable_x64() if the noise is under 1e-5 of the values."
            )
