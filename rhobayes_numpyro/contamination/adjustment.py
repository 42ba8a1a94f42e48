"""The affine map that widens a posterior by the sampling error of its floor (Shaby 2014)."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from ..contrast import make_contrast
from ..model.reader import ModelData
from ..numerics.arrays import Array
from ..numerics.gaussian import GaussianApproximation
from ..optimization.objective import Objective
from .result import Pilot

_MAX_OFFSET = 2.0  # of the mean from the mode, in sds


class Adjustment(NamedTuple):
    """θ ↦ center + matrix (θ − center). A `matrix` of None is the identity."""

    center: np.ndarray | None = None
    matrix: np.ndarray | None = None

    def transform_points(self, theta: Array) -> Array:
        if self.matrix is None:
            return theta
        return self.center + (theta - self.center) @ self.matrix.T

    def transform_approximation(
        self, approximation: GaussianApproximation
    ) -> GaussianApproximation:
        if self.matrix is None:
            return approximation
        return GaussianApproximation(
            self.transform_points(approximation.center),
            self.matrix @ approximation.to_dense().factor,
        )

    def invert(self) -> "Adjustment":
        return self if self.matrix is None else Adjustment(self.center, np.linalg.inv(self.matrix))


def _fit_approximation(model_data: ModelData, pilot: Pilot) -> GaussianApproximation:
    """The Normal approximation under the pilot's floor at β = 4, so that another β keeps its effect.

    Its center is the mean, to first order in the skewness. A stretch about the mode would multiply
    the distance between the two, and so move the mean.
    """
    contrast = make_contrast(model_data.weights, pilot.log_floor)
    objective = Objective.for_rho_posterior(
        model_data, contrast, 4, contrast.add_background(pilot.l, np)
    )
    laplace = objective.maximize_and_fit_laplace(pilot.approximation)
    # By Stein's identity the offset is the mean gradient under that Normal; the nodes are Gauss-Hermite's.
    steps = np.sqrt(3) * laplace.factor.T
    gradients = np.array([objective(theta)[1] for theta in laplace.center + np.r_[steps, -steps]])
    center_gradient = objective(laplace.center)[1]
    offset = laplace.transform_gradient((gradients - center_gradient).sum(0) / 6)
    return laplace.move_to(laplace.to_theta(np.nan_to_num(offset).clip(-_MAX_OFFSET, _MAX_OFFSET)))


def fit_adjustment(model_data: ModelData, pilot: Pilot) -> Adjustment:
    """The stretch that raises the posterior's covariance to at least the pilot's sampling covariance."""
    if pilot.sampling_covariance is None:
        return Adjustment()
    approximation = _fit_approximation(model_data, pilot)
    inverse = approximation.inverse_factor
    variances, axes = linalg.eigh(inverse @ pilot.sampling_covariance @ inverse.T)
    stretched = approximation.factor @ axes * np.sqrt(variances.clip(1))
    # A constraint that is written as a factor is not in θ's transform, so a draw could cross it.
    objective, steps = (
        Objective.for_posterior(model_data, model_data.weights),
        5 * stretched.T[variances > 1],
    )
    if any(
        objective.compute_terms(theta)[1] == -np.inf
        for theta in approximation.center + np.r_[steps, -steps]
    ):
        return Adjustment()
    return Adjustment(approximation.center, stretched @ axes.T @ inverse)
