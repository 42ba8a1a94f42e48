"""What the flagged rows of a site are: errors, a cluster, a tail that the model lacks, or a pattern."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy import special

from .components import compute_tail_cdf
from .constants import CONSTANTS, FLAG_PROBABILITY
from .leverage import bound_covariate
from .observations import SUMMARY_ROW_COUNT
from .residual_summary import SiteResiduals

_EDGES = np.geomspace(CONSTANTS.inlier_cutoff, 1e5, 320)  # of the bins of |z|; the last bin is open
_MIN_LOG_BAYES_FACTOR = 5.0  # the log Bayes factor over clean data that a diagnosis needs
_TAIL_LOG_ODDS = -2.0  # the prior odds of a tail or a cluster, against isolated errors
_MIN_GROUP_SIZE = 4.5  # the rows of a cluster or of a pattern
_MAX_P_VALUE = 1e-3  # of a pattern or of the largest residual, with Bonferroni's correction
_MIN_DISTANCE = 0.3  # Kuiper's, of a pattern; on large data a smaller one may be significant
FITTED_VALUE, ROW_ORDER = "the fitted value", "the row order"


class ResidualShape(StrEnum):
    """The shape of the large residuals. The values are stored in fits."""

    NONE = "none"
    ISOLATED = "isolated errors"
    CLUSTER = "separate cluster"
    BOTH_TAILS = "heavy tails"
    LOWER_TAIL = "lower tail"
    UPPER_TAIL = "upper tail"

    @property
    def is_tail(self) -> bool:
        return self in (
            ResidualShape.BOTH_TAILS,
            ResidualShape.LOWER_TAIL,
            ResidualShape.UPPER_TAIL,
        )


class Diagnosis(NamedTuple):
    """`pattern_variable` names the quantity along which the flags gather, or is empty.

    `is_far` says that they gather at far values of that covariate.
    """

    shape: ResidualShape
    pattern_variable: str = ""
    is_far: bool = False


def _get_masses(cdf: np.ndarray) -> np.ndarray:
    """By bin, from distribution functions at `_EDGES` on the last axis."""
    return np.diff(cdf, append=1).reshape(-1, len(_EDGES))


def _make_shapes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The masses of a grid of log-uniform, of Normal and of generalised Pareto distributions."""
    start, ratio = np.meshgrid([4, 6, 10, 30, 100, 1e3, 1e4], [4, 10, 100])
    isolated = (np.log(_EDGES / start[..., None]) / np.log(ratio[..., None])).clip(0, 1)
    mean, spread = np.meshgrid(np.geomspace(3.5, 1e5, 120), [0.06, 0.12, 0.18, 0.25])
    cluster = special.ndtr((_EDGES / mean[..., None] - 1) / spread[..., None])
    scale, index = np.meshgrid(np.geomspace(0.4, 5, 9), [0.01, 0.2, 0.4, 0.6])
    excess = (_EDGES - CONSTANTS.inlier_cutoff) / scale[..., None]
    tail = 1 - (1 + index[..., None] * excess) ** (-1 / index[..., None])
    return _get_masses(isolated), _get_masses(cluster), _get_masses(tail)


_ISOLATED, _CLUSTERS, _TAILS = _make_shapes()
_NORMAL_MASSES = -np.diff(special.ndtr(-_EDGES), append=0)
# The errors that every shape allows.
_BACKGROUND_MASSES = 0.25 * _get_masses(compute_tail_cdf(_EDGES))[0]


def _compute_log_bayes_factor(
    counts: np.ndarray, expected: np.ndarray, shapes: np.ndarray
) -> float:
    """The log Bayes factor of Poisson `counts` that hold one of `shapes` besides those `expected`."""
    excess, rows = max(counts.sum() - expected.sum(), 1), counts > 0
    gains = np.log1p(excess * shapes[:, rows] / expected[rows]) @ counts[rows] - excess
    return special.logsumexp(gains) - np.log(len(shapes))


def _classify_shape(
    residuals: SiteResiduals, weights: np.ndarray, inlier_count: float
) -> ResidualShape:
    """Compare models of the counts of |z| beyond the cutoff, on each side."""
    z, side_count = np.nan_to_num(residuals.z, posinf=0, neginf=0), 1 + residuals.is_signed
    expected, sides = inlier_count * _NORMAL_MASSES * 2 / side_count + _BACKGROUND_MASSES, []
    for values in (z, -z)[:side_count]:
        rows = values > CONSTANTS.inlier_cutoff
        sides.append(np.bincount(_EDGES.searchsorted(values[rows]) - 1, weights[rows], len(_EDGES)))
    errors = np.array(
        [max(_compute_log_bayes_factor(side, expected, _ISOLATED), 0) for side in sides]
    )
    factors = {
        ResidualShape.NONE: _MIN_LOG_BAYES_FACTOR,
        ResidualShape.ISOLATED: errors.sum(),
        ResidualShape.CLUSTER: -np.inf,
    }
    both = _compute_log_bayes_factor(np.sum(sides, 0), side_count * expected, _TAILS)
    factors[ResidualShape.BOTH_TAILS] = _TAIL_LOG_ODDS + both
    for shape, side, own in zip(
        (ResidualShape.UPPER_TAIL, ResidualShape.LOWER_TAIL), sides, errors, strict=False
    ):
        rest = _TAIL_LOG_ODDS + errors.sum() - own
        if residuals.is_signed:
            factors[shape] = rest + _compute_log_bayes_factor(side, expected, _TAILS)
        if side.sum() - expected.sum() > _MIN_GROUP_SIZE:
            cluster = rest + _compute_log_bayes_factor(side, expected, _CLUSTERS)
            factors[ResidualShape.CLUSTER] = max(factors[ResidualShape.CLUSTER], cluster)
    return max(factors, key=factors.__getitem__)


def _compute_kuiper_distance(
    values: np.ndarray, weights: np.ndarray, outlier_weights: np.ndarray
) -> float:
    """The largest difference, over intervals of `values`, between their shares of the two weights."""
    order = np.argsort(values)
    difference = (outlier_weights / outlier_weights.sum() - weights / weights.sum())[order].cumsum()
    is_last = np.r_[values[order][1:] != values[order][:-1], True]  # of its tied values
    return float(np.ptp(difference[is_last]))


def _find_pattern(
    residuals: SiteResiduals, weights: np.ndarray, outlier_weights: np.ndarray
) -> str:
    """The quantity along which the `outlier_weights` gather most, if Kuiper's test finds that they do."""
    quantities = dict(residuals.covariates)
    if residuals.fitted is not None:
        quantities[FITTED_VALUE] = residuals.fitted
    # On large data, a sample of the rows and one of the flags stand for them all.
    is_flagged = np.flatnonzero(outlier_weights > 0.05 * weights)
    samples = [v[:: len(v) // SUMMARY_ROW_COUNT + 1] for v in (np.flatnonzero(weights), is_flagged)]
    rows, is_first = np.concatenate(samples), np.repeat([True, False], list(map(len, samples)))
    # In a table that is sorted by its response, the residuals follow the order too.
    size = np.nan_to_num(residuals.z[samples[0]]).clip(
        -CONSTANTS.inlier_cutoff, CONSTANTS.inlier_cutoff
    )
    if abs(np.corrcoef(size, samples[0])[0, 1]) < 0.9:
        quantities[ROW_ORDER] = np.arange(len(weights))
    weights, outlier_weights = weights[rows] * is_first, outlier_weights[rows] * ~is_first
    distances = {
        k: _compute_kuiper_distance(v[rows], weights, outlier_weights)
        for k, v in quantities.items()
    }
    if not distances or outlier_weights.sum() < _MIN_GROUP_SIZE:
        return ""
    name = max(distances, key=lambda key: round(distances[key], 2))
    count = 1 / (1 / outlier_weights.sum() + 1 / weights.sum())
    square = (distances[name] * (count**0.5 + 0.155 + 0.24 / count**0.5)) ** 2  # Stephens 1970
    p_value = 8 * max(square, 1) * np.exp(-2 * square) * len(distances)
    return name if p_value < _MAX_P_VALUE and distances[name] > _MIN_DISTANCE else ""


@np.errstate(all="ignore")
def diagnose_site(
    residuals: SiteResiduals, weights: np.ndarray, probability: np.ndarray
) -> Diagnosis:
    """`probability` is each row's of being an outlier. A site without a flag has no diagnosis."""
    if not np.any((probability > FLAG_PROBABILITY) & (weights > 0)):
        return Diagnosis(ResidualShape.NONE)
    outlier_weights = weights * probability
    inlier_count = (weights - outlier_weights) @ ~np.isnan(residuals.z)
    shape, pattern_variable = (
        _classify_shape(residuals, weights, inlier_count),
        _find_pattern(residuals, weights, outlier_weights),
    )
    largest = np.nanmax(np.abs(residuals.z[weights > 0]), initial=0)
    if shape is ResidualShape.NONE and 2 * weights.sum() * special.ndtr(-largest) < _MAX_P_VALUE:
        shape = ResidualShape.ISOLATED
    if pattern_variable not in residuals.covariates:
        return Diagnosis(shape, pattern_variable)
    is_far = np.abs(residuals.covariates[pattern_variable]) > bound_covariate(CONSTANTS.tail_start)
    return Diagnosis(
        shape, pattern_variable, bool(outlier_weights @ is_far > 0.7 * outlier_weights.sum())
    )
