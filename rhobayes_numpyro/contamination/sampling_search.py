"""The search on a model that no mode represents: short chains, reweighted between windows."""

import numpy as np
from scipy import special, stats

from ..contrast import is_finite_density
from ..mcmc.adaptation import run_adaptation_window
from ..mcmc.chains import ChainState, Draws, init_chains
from ..mcmc.transitions import Algorithm, Sampler
from ..model.reader import ModelData
from ..numerics.progress import Progress
from ..optimization.likelihood import Likelihood
from ..optimization.modes import WeightedFit, run_initial_ascent
from ..target import make_bayes_target
from .constants import CONSTANTS
from .em import fit_mixture
from .observations import Observations, compute_quantile
from .residual_summary import summarize_residuals
from .residuals import calibrate_surprisal, compute_residuals, make_point_residuals
from .result import Pilot, PilotKind, freeze_floor
from .starts import compute_huber_weights, get_trimmed_share

_BURN_IN_WINDOWS = (10, 10, 15, 20, 30)
_WINDOW = 40
_SUMMARY_DRAW_COUNT = 48
_MAX_LEVERAGE = 0.75  # beyond it, the draws do not determine a leave-one-out residual


def _summarize_draws(model_data: ModelData, observations: Observations, draws: Draws) -> np.ndarray:
    """By observation, the mean and the variance of z, and the means of l and of log dz/dy."""
    thetas = draws.theta[:, draws.theta.shape[1] // 4 :].reshape(-1, model_data.d)
    thetas = thetas[:: len(thetas) // _SUMMARY_DRAW_COUNT + 1]
    totals = np.zeros((4, len(model_data.weights)))
    for batch in np.array_split(thetas, min(len(thetas) * model_data.n // 2**20 + 1, len(thetas))):
        residuals = compute_residuals(
            observations, Likelihood(model_data, has_gradient=False).evaluate(batch)
        )
        z = residuals.get_nearest_z().clip(-1e15, 1e15)
        with np.errstate(invalid="ignore"):
            width = np.nan_to_num(residuals.high - residuals.low, nan=np.inf)
        log_width = np.log(width.clip(1e-30, 1e-3 * np.abs(z) + 1))
        totals += np.sum([z, z**2, residuals.l, log_width - residuals.log_width], 1)
    totals /= len(thetas)
    totals[1] = (totals[1] - totals[0] ** 2).clip(0)
    return totals


def _studentize(mean: np.ndarray, variance: np.ndarray, inlier_weights: np.ndarray) -> np.ndarray:
    """z under the predictive distribution of the other rows, for a row that had weight `inlier_weights`."""
    own_share = np.minimum(inlier_weights * variance, _MAX_LEVERAGE)
    uncertainty = (1 - inlier_weights) * variance
    return mean / (1 - own_share) ** 0.5 / (uncertainty + 1) ** 0.5


def search_by_sampling(
    model_data: ModelData,
    observations: Observations,
    start: WeightedFit,
    rng: np.random.Generator,
    progress: Progress,
) -> Pilot:
    """Huber's weights, a trimmed fit, then stochastic EM. `start.weights` are the central rows'."""
    weights, cutoff = observations.weights, CONSTANTS.inlier_cutoff
    fit = run_initial_ascent(model_data, start, start.weights)
    points = fit.approximation.draw_points(rng, 4, 0.5)
    chains = init_chains(Sampler(Algorithm.NUTS), fit.approximation, points)

    def run_window(
        chains: ChainState, inlier_weights: np.ndarray, l: np.ndarray, count: int
    ) -> tuple[ChainState, np.ndarray]:
        target = make_bayes_target(model_data, weights * inlier_weights * is_finite_density(l), l)
        chains, draws = run_adaptation_window(chains, target, count, rng, progress)
        return chains, _summarize_draws(model_data, observations, draws)

    inlier_weights, l = (start.weights > 0) * 1.0, fit.l
    for count in _BURN_IN_WINDOWS:
        chains, (mean, variance, l, log_jacobian) = run_window(chains, inlier_weights, l, count)
        # A bounded influence moves a group's effect to its rows. Gross values have none.
        size = np.abs(mean) / np.sqrt(1 + (1 - inlier_weights) * variance) + 1e-9
        inlier_weights = compute_huber_weights(size)
    level = get_trimmed_share(observations)
    limit = compute_quantile(size, weights, level).clip(1e-3) / stats.halfnorm.ppf(level)
    inlier_weights *= (limit * cutoff / 2 / size).clip(max=1) ** 2
    for stage in range(12):
        chains, (mean, variance, l, log_jacobian) = run_window(chains, inlier_weights, l, _WINDOW)
        if not stage:
            observations = calibrate_surprisal(
                observations, l, np.abs(mean) < 2 * CONSTANTS.tail_start
            )
        z = _studentize(mean, variance, inlier_weights)
        residuals = make_point_residuals(
            z[None], log_jacobian[None], stats.norm.logpdf(z[None]) + log_jacobian
        )
        log_floor, objective = fit_mixture(observations, residuals)
        log_odds, floor = freeze_floor(residuals.l[0], log_floor)
        last, inlier_weights = inlier_weights, special.expit(-log_odds)
        if stage > 1 and weights @ np.abs(inlier_weights - last) < 0.3 + 0.02 * np.sqrt(
            model_data.n
        ):
            break
    evaluation = Likelihood(model_data, has_gradient=False).evaluate(
        chains.approximation.center[None]
    )
    summary = summarize_residuals(observations, evaluation, nearest=z)
    return Pilot(
        PilotKind.NO_REGULAR_MODE,
        chains.approximation,
        l,
        log_odds,
        floor,
        objective,
        residuals=summary,
    )
