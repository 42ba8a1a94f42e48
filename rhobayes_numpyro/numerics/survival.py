"""The distribution of the censoring limits."""

import numpy as np


def estimate_censoring_survival(
    values: np.ndarray, is_censored: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The reverse Kaplan-Meier estimate, under censoring on the right. SciPy's takes no weights.

    Returns the distinct limits, and the probability that a limit lies beyond none, the first, the
    first two and so on of them.
    """
    is_event = is_censored & (weights > 0)
    limits, groups = np.unique(values[is_event], return_inverse=True)
    events, order = np.bincount(groups, weights[is_event], len(limits)), np.argsort(values)
    beyond = np.r_[np.cumsum(weights[order][::-1])[::-1], 0]
    later = beyond[np.searchsorted(values[order], limits, "right")]
    return limits, np.r_[1, np.cumprod(later / (later + events))]
