"""The constants of the contamination model and of its search."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """z is a quantile residual, and u a covariate in robust standard deviations from its median."""

    # The outlier densities.
    tail_start: float = 4.0  # the |z| from which the tails are log-Pareto
    cluster_min_rms: float = 3.0  # of the cluster's z
    cluster_spread_bounds: tuple[float, float] = (0.06, 0.35)  # of a shift's sd over its mean

    # The priors. A "prior" is the mean and the sd of a Normal.
    presence_log_odds: float = -1.0  # that a component is present
    binary_log_odds: float = -3.0  # added to those for each coefficient of a binary outcome
    fault_presence_bounds: tuple[float, float] = (-3.0, 4.0)  # of those log-odds, for a fault
    fault_share: tuple[float, float] = (0.2, 0.04)  # the start and the sd of a half-Normal penalty
    absent_expected_count: float = 0.05  # the outliers that an absent tail expects in all the data
    log_odds_prior: tuple[float, float] = (-3.0, 2.0)  # of a row's being in a component
    fault_log_odds_prior: tuple[float, float] = (0.0, 2.0)  # of a fault, at |u| = tail_start
    fault_power: float = 8.0  # of |u| in the odds of a fault
    log_spread_prior: tuple[float, float] = (-1.5, 0.7)  # of the cluster's sd over its rms
    wide_log_odds: float = -1.0  # of wide noise, against a shift of one sign
    region_log_odds: float = 1.0  # that the cluster's odds vary along some covariate
    region_slope_sd: float = 6.0  # of the cluster's log-odds along a covariate
    max_prior_share: float = 1 / 3  # of the rows in the tails, the marginal and the cluster
    max_outlier_share: float = 0.55  # of outliers, given the data

    # The search and the merging of fits.
    subset_share: float = 0.65  # of the rows in a start's half-space
    trimmed_share: float = 0.55  # of the rows in a trimmed fit
    inlier_cutoff: float = 2.5  # the |z| or |u| up to which a start counts a row as ordinary
    borderline_share: float = 0.025  # of the information that may be missing without a bootstrap
    borderline_row_count: float = 2.0  # added to that limit, in rows
    no_floor_row_count: float = 10.0  # added as well, if the best fit has no outlier component
    # The multiplier of the excess variance, and the missing information at which it halves.
    small_sample_correction: tuple[float, float] = (5.0, 100.0)
    evidence_margin: float = 1.5  # the sampling sds by which a fit may trail and be kept
    min_probability: float = 0.02  # of a solution that is sampled


CONSTANTS = Constants()
FLAG_PROBABILITY = 0.5  # the outlier probability above which a row is reported as flagged
