"""Maximisers of functions on NumPy arrays, behind one protocol. SciPy supplies each algorithm."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from scipy import optimize

from .gaussian import GaussianApproximation

type ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]
type ValuesAndJacobian = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
type BatchedValue = Callable[[np.ndarray], np.ndarray]  # from rows of θ to their values


class SolverStatus(Enum):
    CONVERGED = auto()
    STOPPED = auto()  # at the limit on its steps, or where a line search failed
    INVALID_START = auto()  # the value or the gradient there is not finite


class SolverResult(NamedTuple):
    """The best point that a solver evaluated, and the value there."""

    theta: np.ndarray
    value: float
    status: SolverStatus


class Solver[Function, Start](Protocol):
    """A solver holds its settings, and keeps no state between calls."""

    def maximize(self, function: Function, start: Start) -> SolverResult: ...


def _get_status(has_converged: bool) -> SolverStatus:
    return SolverStatus.CONVERGED if has_converged else SolverStatus.STOPPED


@dataclass(frozen=True)
class Lbfgs(Solver[ValueAndGradient, GaussianApproximation]):
    """L-BFGS in the coordinates of `start`, from its center, until the gradient is under `tolerance`.

    SciPy's first step has length one. In units of the gradient that is Newton's step, which is
    trusted up to `trust_radius` sds.
    """

    max_steps: int
    tolerance: float
    trust_radius: float

    @np.errstate(all="ignore")
    def maximize(self, function: ValueAndGradient, start: GaussianApproximation) -> SolverResult:
        first_value, gradient = function(start.center)
        if not (abs(first_value) < np.inf and np.isfinite(gradient).all()):
            return SolverResult(start.center, -np.inf, SolverStatus.INVALID_START)
        best_theta, best_value = start.center, first_value
        gradient_norm = np.linalg.norm(start.transform_gradient(gradient))
        unit = np.clip(gradient_norm, self.tolerance, self.trust_radius)

        def compute_loss(z: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best_theta, best_value
            value, gradient = function(theta := start.to_theta(unit * z))
            if not (abs(value) < np.inf and np.isfinite(gradient).all()):
                return 1e3, np.zeros_like(z)
            if value > best_value:
                best_theta, best_value = theta, value
            loss = (first_value - value) / unit**2
            gradient = -start.transform_gradient(gradient) / unit
            # Compress overshoots, whose size would break the line search.
            return (1 + np.log(loss), gradient / loss) if loss > 1 else (loss, gradient)

        info = optimize.fmin_l_bfgs_b(
            compute_loss,
            np.zeros(start.factor.shape[-1]),
            m=20,
            factr=1e8,
            pgtol=self.tolerance / unit,
            maxiter=self.max_steps,
            maxfun=2 * self.max_steps,
            maxls=12,
        )[2]
        return SolverResult(best_theta, best_value, _get_status(not info["warnflag"]))


@dataclass(frozen=True)
class Maximin(Solver[ValuesAndJacobian, GaussianApproximation]):
    """Maximises the smallest of several values, by sequential quadratic programming.

    The maximiser is often on a kink where two values tie, so each is a constraint on a lower bound.
    A point with a value of NaN is not a result.
    """

    max_steps: int
    tolerance: float

    def maximize(self, function: ValuesAndJacobian, start: GaussianApproximation) -> SolverResult:
        best_theta, best_value = start.center, -np.inf

        @functools.lru_cache(1)
        def evaluate(z: tuple) -> tuple[np.ndarray, np.ndarray]:
            nonlocal best_theta, best_value
            values, jacobian = function(theta := start.to_theta(np.array(z)))
            if values.min() > best_value:
                best_theta, best_value = theta, values.min()
            return np.fmax(values, -1e9), np.nan_to_num(start.transform_gradient(jacobian))

        origin = np.zeros(len(start.center))
        first_values = evaluate(tuple(origin))[0]
        if best_value == -np.inf:
            return SolverResult(start.center, best_value, SolverStatus.INVALID_START)
        result = optimize.minimize(
            lambda x: -x[-1],
            np.r_[origin, first_values.min()],
            jac=lambda x: np.r_[origin, -1],
            constraints={
                "type": "ineq",
                "fun": lambda x: evaluate(tuple(x[:-1]))[0] - x[-1],
                "jac": lambda x: np.c_[evaluate(tuple(x[:-1]))[1], -np.ones(len(first_values))],
            },
            method="SLSQP",
            options={"maxiter": self.max_steps, "ftol": self.tolerance},
        )
        return SolverResult(best_theta, best_value, _get_status(result.success))


@dataclass(frozen=True)
class DifferentialEvolution(Solver[BatchedValue, np.ndarray]):
    """It needs no gradient. `start` is a population with a θ in each row, the best first."""

    max_steps: int
    rng: np.random.Generator

    def maximize(self, function: BatchedValue, start: np.ndarray) -> SolverResult:
        radius = 100 * np.ptp(start, axis=0) + 1e-6 * np.abs(start[0]) + 1e-30
        result = optimize.differential_evolution(
            lambda thetas: -function(thetas.T).clip(-1e30),
            np.stack([start[0] - radius, start[0] + radius], 1),
            init=start,
            strategy="randtobest1bin",
            recombination=0.9,
            maxiter=self.max_steps,
            tol=0,
            atol=2e-3,
            polish=False,
            vectorized=True,
            updating="deferred",
            rng=self.rng,
        )
        return SolverResult(result.x, -result.fun, _get_status(result.success))
