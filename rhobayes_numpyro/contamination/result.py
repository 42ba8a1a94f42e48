"""The result of fitting the contamination model."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy import special

from ..numerics.gaussian import GaussianApproximation
from .residual_summary import SiteResiduals

_FLOOR_DOUBLING_LOG_ODDS = 3.0
_MAX_LOG_FLOOR_INCREASE = 10.0


class PilotKind(Enum):
    """How a solution's fit was found."""

    MODE = auto()  # a mode with its curvature
    NO_REGULAR_MODE = auto()  # no mode represents the posterior, so chains must find it
    NONSMOOTH = auto()  # without gradients, or in a finite model


class Pilot(NamedTuple):
    """One solution: a fit of θ together with its choice of outliers.

    kind
        How it was found.
    approximation
        The fit and its uncertainty.
    l
        The log-densities at the fit; for a sampled pilot, their means.
    outlier_log_odds
        Each observation's log-odds of being an outlier.
    log_floor
        log δ.
    log_evidence
        The contamination model's log-evidence about this solution.
    other_modes
        Other modes that were met, as values of θ.
    has_ties
        Whether one value fills so much of a continuous site that a competitor could concentrate there.
    has_unvisited_modes
        Whether the search for modes ended while it still met new ones, and none was clearly best.
    residuals
        By site, for the most probable solution.
    sampling_covariance
        The covariance of θ when the floor is fitted too. It is None unless rows are borderline.
    """

    kind: PilotKind
    approximation: GaussianApproximation
    l: np.ndarray
    outlier_log_odds: np.ndarray
    log_floor: np.ndarray
    log_evidence: float = 0.0
    other_modes: tuple[np.ndarray, ...] = ()
    has_ties: bool = False
    has_unvisited_modes: bool = False
    residuals: tuple[SiteResiduals, ...] = ()
    sampling_covariance: np.ndarray | None = None


@np.errstate(all="ignore")
def freeze_floor(
    l: np.ndarray, log_floor: np.ndarray, temperature: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """The log-odds of being an outlier, and the floor of the ρ-posterior, from the mixture's floor.

    A solution's certain outliers stay outliers: their floor rises with their odds. Otherwise a
    competitor that widens or bends to cover them would gain a whole term from each.
    """
    log_odds = np.fmin(log_floor - l / temperature, 1e3).clip(-1e3)
    increase = -special.log_expit(_FLOOR_DOUBLING_LOG_ODDS - log_odds).clip(
        -_MAX_LOG_FLOOR_INCREASE
    )
    tempered = temperature * log_floor + (1 - temperature) * log_odds.clip(max=0)
    return log_odds, tempered + increase
