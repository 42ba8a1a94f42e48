"""The mode of a posterior whose best competitor moves with t."""

import numpy as np

from ..numerics.solvers import Maximin
from ..optimization.objective import Objective
from .candidates import CandidateSet
from .competitor_search import find_local_competitors


def find_minimax_mode(candidates: CandidateSet, start: np.ndarray) -> np.ndarray:
    """Minimise β Ψ − log prior from `start`, which may be hundreds of standard deviations away.

    With outliers, one competitor returns to the good data and another stays just beyond t, and the
    mode is often where they tie. By the envelope theorem their gradients need no inner derivative.
    """
    model_data, contrast, beta = candidates.model_data, candidates.contrast, candidates.rho.beta

    def compute_log_densities(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-density against each competitor, and its gradient."""
        inner, competitors = find_local_competitors(candidates, theta)
        l_batch = (contrast.add_background(inner.compute_pointwise(one), np) for one in competitors)
        objectives = (
            Objective.for_rho_posterior(model_data, contrast, beta, log_density)
            for log_density in l_batch
        )
        values, gradients = map(np.array, zip(*(one(theta) for one in objectives), strict=True))
        # Ψ ≥ 0, so a value above the log-prior means that the search for the competitors failed.
        has_failed = not values.min() < 1 + inner.compute_terms(theta)[1]
        return values * np.nan if has_failed else values, gradients

    solver = Maximin(max_steps=40, tolerance=0.05)
    return solver.maximize(compute_log_densities, candidates.approximation.move_to(start)).theta
