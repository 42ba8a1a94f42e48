"""Each solver finds a known maximiser, and reports its status."""

import numpy as np
import pytest

from rhobayes_numpyro.numerics.gaussian import GaussianApproximation
from rhobayes_numpyro.numerics.solvers import DifferentialEvolution, Lbfgs, Maximin, SolverStatus
from tests.support.fitting import SEED

START = GaussianApproximation(np.zeros(2), np.ones(2))
MAXIMIZER, CURVATURE = np.array([3.0, -1.0]), np.array([1.0, 20.0])


def compute_quadratic(theta):
    return -((theta - MAXIMIZER) ** 2) @ CURVATURE / 2, -(theta - MAXIMIZER) * CURVATURE


def compute_two_quadratics(theta):
    """Their smaller value is highest where they tie, at `MAXIMIZER`."""
    return compute_quadratic(theta + np.array([[1, 0], [-1, 0]]))


def run_solver(name, max_steps):
    if name == "L-BFGS":
        return Lbfgs(max_steps, 1e-4, 5).maximize(compute_quadratic, START)
    if name == "maximin":
        return Maximin(max_steps, 1e-8).maximize(compute_two_quadratics, START)
    solver = DifferentialEvolution(max_steps, rng := np.random.default_rng(SEED))
    return solver.maximize(
        lambda thetas: compute_quadratic(thetas)[0], 3 * rng.normal(size=(40, 2))
    )


@pytest.mark.parametrize("name", ["L-BFGS", "maximin", "evolution"])
def test_a_solver_converges_or_reports_its_step_limit(name):
    theta, _, status = run_solver(name, 200)
    assert status is SolverStatus.CONVERGED
    np.testing.assert_allclose(theta, MAXIMIZER, atol=0.05)
    assert run_solver(name, 1).status is SolverStatus.STOPPED


@pytest.mark.parametrize(
    ("solver", "function"),
    [(Lbfgs(9, 1e-4, 5), compute_quadratic), (Maximin(9, 1e-4), compute_two_quadratics)],
)
def test_a_start_without_a_finite_value_is_reported(solver, function):
    assert (
        solver.maximize(function, START.move_to(np.full(2, np.nan))).status
        is SolverStatus.INVALID_START
    )
