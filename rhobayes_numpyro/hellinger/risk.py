"""The posterior risk of a loss on the Hellinger distance, and its minimiser."""

from collections.abc import Callable

import numpy as np
from scipy import special

from ..numerics.gaussian import GaussianApproximation
from ..numerics.solvers import Lbfgs
from ..validation import check_positive

Loss = float | tuple[float, float] | Callable[[np.ndarray], np.ndarray]


def make_risk(loss: Loss) -> tuple[Callable, Callable]:
    """A function of the distances that rises with the mean loss, and the mean loss from its value."""
    if callable(loss):
        return lambda z: np.mean(loss(z)), float
    power, rate = loss if isinstance(loss, tuple | list) else (loss, None)
    check_positive("The loss's power", power)
    if rate is None:
        return (
            lambda z: np.mean(z**power) ** (2 / max(power, 2)),
            lambda v: v ** (max(power, 2) / 2),
        )
    check_positive("The loss's rate", rate)
    return lambda z: special.logsumexp(rate * z**power, b=1 / len(z)), special.expm1


def minimize_risk(risk: Callable, start: np.ndarray, thetas: np.ndarray) -> np.ndarray:
    """From `start`, in the coordinates of the draws `thetas`, by differences too wide for noise."""
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(thetas.T)))
    axes, steps = vectors * np.sqrt(values.clip(0)), np.eye(len(start))
    base = risk(start)
    unit = np.mean([abs(risk(start + axes @ z) - base) for z in (*steps[-3:], *-steps[-3:])])
    if not unit > 0:
        return start

    def compute_gain(z: np.ndarray) -> float:
        return (base - risk(start + axes @ z)) / unit

    def evaluate(z: np.ndarray) -> tuple[float, np.ndarray]:
        differences = [compute_gain(z + step) - compute_gain(z - step) for step in 0.1 * steps]
        return compute_gain(z), np.array(differences) / 0.2

    origin = GaussianApproximation(np.zeros(len(start)), np.ones(len(start)))
    solver = Lbfgs(max_steps=15, tolerance=0.01, trust_radius=1)
    return start + axes @ solver.maximize(evaluate, origin).theta
