"""The search on a model without usable gradients, by differential evolution."""

import numpy as np

from ..contrast import clip_log_density
from ..model.reader import ModelData
from ..optimization.derivative_free import (
    approximate_bayes_posterior,
    draw_initial_pool,
    draw_multiscale_points,
    maximize_score,
    measure_widths,
)
from ..optimization.likelihood import Likelihood
from ..optimization.modes import compute_prior_approximation
from .em import fit_mixture
from .observations import Observations, compute_quantile
from .residual_summary import summarize_residuals
from .residuals import calibrate_surprisal, compute_residuals
from .result import Pilot, PilotKind, freeze_floor
from .starts import get_trimmed_share

_MAX_LOG_DENSITY_EXCESS = 8.0  # over the median log-density, beside a pole


def search_without_gradients(
    model_data: ModelData, observations: Observations, rng: np.random.Generator
) -> Pilot:
    """A trimmed fit; then the mixture and θ in turn, each by a global search."""
    pool, weights = draw_initial_pool(model_data, rng), observations.weights

    def compute_trimmed_score(log_prior: np.ndarray, l: np.ndarray) -> np.ndarray:
        l = np.fmax(l, -1e6).clip(max=1e3).astype(float)
        order = np.argsort(-l)
        mass = weights[order].cumsum(-1) / weights.sum()
        # The best few rows may sit on a pole.
        is_kept = (mass <= get_trimmed_share(observations) + 1 / model_data.n) & (
            mass > min(model_data.d / model_data.n, 0.3)
        )
        return log_prior + (np.take_along_axis(l, order, -1) * weights[order] * is_kept).sum(-1)

    theta = maximize_score(model_data, compute_trimmed_score, pool, rng, 60)
    approximation, best = compute_prior_approximation(model_data).move_to(theta), None
    for _ in range(8):
        evaluation = Likelihood(model_data, has_gradient=False).evaluate(theta[None])
        l, calibrated = (
            evaluation.l[0],
            calibrate_surprisal(observations, evaluation.l[0], weights > 0),
        )
        max_log_density = compute_quantile(l, weights, 0.5) + _MAX_LOG_DENSITY_EXCESS
        evaluation = evaluation._replace(l=np.minimum(evaluation.l, max_log_density))
        log_floor, objective = fit_mixture(calibrated, compute_residuals(calibrated, evaluation))
        objective += evaluation.log_prior[0]
        if best and not objective > best.log_evidence + 0.1:
            break

        def compute_score(
            log_prior: np.ndarray,
            l: np.ndarray,
            max_log_density: np.ndarray = max_log_density,
            log_floor: np.ndarray = log_floor,
        ) -> np.ndarray:
            capped = clip_log_density(l, np).clip(max=max_log_density)
            return log_prior + np.logaddexp(capped, log_floor) @ weights

        approximation = measure_widths(model_data, compute_score, theta)
        log_odds, floor = freeze_floor(evaluation.l[0], log_floor)
        best = Pilot(PilotKind.NONSMOOTH, approximation, l, log_odds, floor, objective)
        best = best._replace(residuals=summarize_residuals(calibrated, evaluation))
        theta = maximize_score(
            model_data,
            compute_score,
            np.r_[draw_multiscale_points(approximation, rng), pool[:512]],
            rng,
        )
    assert best
    has_other = np.any(best.outlier_log_odds > 0) and not model_data.layout.has_finite_state_space
    others = (approximate_bayes_posterior(model_data, rng).center,) if has_other else ()
    return best._replace(
        log_evidence=best.log_evidence + best.approximation.log_volume, other_modes=others
    )
