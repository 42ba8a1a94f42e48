"""The integral of an unnormalised posterior, with or without its draws."""

import numpy as np
from numpyro.diagnostics import effective_sample_size
from scipy import optimize, special, stats

from ..numerics.gaussian import GaussianApproximation
from ..supremum.prepared import PreparedTarget
from ..target import BATCH_SIZE, Target, compute_log_densities
from .assembly import SolutionDraws
from .finite import enumerate_states

_PROPOSAL_COUNT = 4000


def _draw_proposals(d: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """From a Student-t in whitened coordinates."""
    return stats.multivariate_t(np.zeros(d), df=5 + d).rvs(count, rng).reshape(-1, d)


def _compute_log_ratios(
    target: Target, approximation: GaussianApproximation, z: np.ndarray
) -> np.ndarray:
    """The target's log-density over that of `_draw_proposals`, at `z` in the approximation's coordinates."""
    proposal = stats.multivariate_t(np.zeros(z.shape[1]), df=5 + z.shape[1])
    log_densities = compute_log_densities(target, approximation.to_theta(z))
    return log_densities - proposal.logpdf(z) + approximation.log_volume


def estimate_log_mass(prepared: PreparedTarget) -> float:
    """The log of the adjusted target's integral, up to a constant, by importance sampling."""
    approximation = prepared.approximation
    z = _draw_proposals(prepared.model_data.d, 8 * BATCH_SIZE, np.random.default_rng(0))
    stretched = prepared.adjustment.transform_approximation(approximation)
    log_jacobian = stretched.log_volume - approximation.log_volume
    return special.logsumexp(_compute_log_ratios(prepared.target, approximation, z)) + log_jacobian


def estimate_log_evidence(draws: SolutionDraws, rng: np.random.Generator) -> tuple[float, float]:
    """log ∫ prior exp(−β Ψ) and its variance, by bridge sampling (Meng and Wong 1996).

    The proposal is a Student-t, fitted to the first half of each chain and bridged to the second.
    """
    prepared = draws.prepared
    if prepared.model_data.layout.has_finite_state_space:
        return float(special.logsumexp(enumerate_states(prepared)[2])), 0.0
    d, (fitted, held_out) = prepared.model_data.d, np.array_split(draws.theta, 2, axis=1)
    approximation = prepared.approximation.fit_draws(
        prepared.approximation.to_z(fitted.reshape(-1, d))
    )
    z = np.r_[_draw_proposals(d, _PROPOSAL_COUNT, rng), approximation.to_z(held_out.reshape(-1, d))]
    ratios = _compute_log_ratios(prepared.target, approximation, z)
    proposal_log_ratios, posterior_log_ratios = np.split(
        ratios.clip(ratios.max() - 1e4), [_PROPOSAL_COUNT]
    )

    def compute_log_weights(log_evidence: float) -> tuple[np.ndarray, np.ndarray]:
        return special.log_expit(proposal_log_ratios - log_evidence), special.log_expit(
            log_evidence - posterior_log_ratios
        )

    def compute_imbalance(log_evidence: float) -> float:
        numerator, denominator = (
            special.logsumexp(v, b=1 / len(v)) for v in compute_log_weights(log_evidence)
        )
        return numerator - denominator

    log_evidence = optimize.brentq(compute_imbalance, ratios.max() - 2e4, ratios.max() + 50)
    numerator, denominator = (
        len(v) * special.softmax(v) for v in compute_log_weights(log_evidence)
    )
    effective = np.fmin(
        effective_sample_size(denominator.reshape(len(held_out), -1)), len(denominator)
    )
    return log_evidence, float(
        numerator.var() / len(numerator) + denominator.var() / max(effective, 1)
    )
