"""Affine coordinates in which a posterior is close to a standard Normal."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ..validation import require_memory
from .arrays import Array, as_default_float

MAX_DENSE_DIMENSION = 128  # parameters for which a full covariance is learnt from draws


class GaussianApproximation(NamedTuple):
    """θ = center + factor · z. `factor` is a matrix, or a vector that stands for a diagonal one."""

    center: Array
    factor: Array

    def transform_step(self, z: Array) -> Array:
        return z @ self.factor.T if self.factor.ndim == 2 else z * self.factor

    def to_theta(self, z: Array) -> Array:
        return self.center + self.transform_step(z)

    def transform_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in θ as a gradient in z."""
        return gradient @ self.factor if self.factor.ndim == 2 else gradient * self.factor

    def to_z(self, theta: np.ndarray) -> np.ndarray:
        offset = theta - self.center
        if self.factor.ndim == 1:
            return offset / self.factor
        return np.linalg.solve(self.factor / self.sd[:, None], (offset / self.sd).T).T

    def move_to(self, center: np.ndarray) -> "GaussianApproximation":
        return GaussianApproximation(center, self.factor)

    def contains_point(self, theta: np.ndarray, margin: float = 1.0) -> bool:
        """Whether θ is within the bulk of the approximation."""
        return bool(np.sum(self.to_z(theta) ** 2) < margin * (9 + 2 * len(theta)))

    def to_default_float(self) -> "GaussianApproximation":
        return GaussianApproximation(as_default_float(self.center), as_default_float(self.factor))

    def to_dense(self) -> "GaussianApproximation":
        if self.factor.ndim == 2:
            return self
        d = len(self.center)
        require_memory(
            64.0 * d**2,
            f"A covariance of {d} parameters",
            "Use fewer parameters or, in variational, guide='mean-field'.",
        )
        return GaussianApproximation(self.center, np.diag(self.factor))

    def draw_points(self, rng: np.random.Generator, count: int, spread: float = 1.0) -> np.ndarray:
        return self.to_theta(spread * rng.standard_normal((count, len(self.center))))

    @property
    def sd(self) -> np.ndarray:
        return np.linalg.norm(self.factor, axis=1) if self.factor.ndim == 2 else self.factor

    @property
    def conditional_sd(self) -> np.ndarray:
        """The sd of each parameter when the others are held fixed."""
        if self.factor.ndim == 1:
            return self.factor
        return 1 / np.linalg.norm(self.inverse_factor, axis=0)

    @property
    def inverse_factor(self) -> np.ndarray:
        if self.factor.ndim == 1:
            return 1 / self.factor
        return np.linalg.inv(self.factor / self.sd[:, None]) / self.sd

    def get_covariance(self, order: np.ndarray) -> np.ndarray:
        """The covariance of θ[order], or its diagonal if the factor is a vector."""
        factor = self.factor[order]
        return factor @ factor.T if factor.ndim == 2 else factor**2

    @property
    def log_volume(self) -> float:
        if self.factor.ndim == 2:
            return float(np.linalg.slogdet(self.factor)[1])
        return float(np.log(self.factor).sum())

    def fit_draws(
        self, z: np.ndarray, gradients: np.ndarray | None = None
    ) -> "GaussianApproximation":
        """The approximation of draws z. With their gradients, it is exact for a Normal from few draws.

        That estimate is the geometric mean of the draws' covariance and the inverse covariance of
        the gradients, as in nutpie's Fisher adaptation. BlackJAX's estimator compiles for each
        number of draws, which makes a first fit 1.7 times as long.
        """
        count, d = z.shape
        draw_sd = z.std(0) + 1e-6
        gradient_sd = 1 / draw_sd if gradients is None else gradients.std(0) + 1e-6
        scale = np.sqrt(draw_sd / gradient_sd).clip(1e-3, 1e3)
        factor = self.factor * scale
        if factor.ndim == 2 and d <= min(MAX_DENSE_DIMENSION, count / 2):
            ridge = np.eye(d) * (1e-3 + d / count / 20)
            covariance = np.cov(z.T / scale[:, None]) + ridge
            if gradients is not None:
                root = _compute_matrix_power(covariance, 0.5)
                inner = root @ (np.cov(gradients.T * scale[:, None]) + ridge) @ root
                covariance = root @ _compute_matrix_power(inner, -0.5) @ root
            factor = factor @ _compute_matrix_power(covariance, 0.5)
        return GaussianApproximation(self.to_theta(z.mean(0)), factor)


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-12) ** exponent @ vectors.T


def is_new_mode(
    theta: np.ndarray, modes: Iterable[GaussianApproximation], margin: float = 1.0
) -> bool:
    """Whether θ lies outside the bulk of each of `modes`."""
    return not any(mode.contains_point(theta, margin) for mode in modes)


def select_distinct_modes(modes: Sequence[GaussianApproximation], margin: float = 1.0) -> list[int]:
    """The indices of the `modes` whose center is a new mode, given those selected before it."""
    indices: list[int] = []
    for index, mode in enumerate(modes):
        if is_new_mode(mode.center, (modes[i] for i in indices), margin):
            indices.append(index)
    return indices
