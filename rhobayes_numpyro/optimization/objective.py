"""One compiled objective, driven from the host, for every optimisation outside the sampler."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..contrast import Contrast, get_baseline, is_finite_density, make_contrast
from ..model.program import Model
from ..model.reader import ModelData
from ..numerics.arrays import as_default_float
from ..numerics.compilation import jit_program
from ..numerics.curvature import whiten_factor
from ..numerics.gaussian import GaussianApproximation
from ..numerics.solvers import Lbfgs, SolverResult
from .likelihood import Likelihood

PROBE_STEP = 0.5  # the step of finite differences, in posterior standard deviations


@functools.partial(jit_program, optimization_level=1)
def evaluate_objective(
    model: Model,
    theta: jax.Array,
    contrast: Contrast,
    reference: jax.Array,
    prior_weight: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """(value, log-prior, *gradient) in one array, and l."""

    def compute_value(theta: jax.Array) -> tuple[jax.Array, tuple]:
        log_prior, l = model.evaluate(theta)
        value = 4 * contrast.sum_contrast(l, reference) + prior_weight * log_prior
        return jnp.where(log_prior > -jnp.inf, value, -jnp.inf), (log_prior, l)

    (value, (log_prior, l)), gradient = jax.value_and_grad(compute_value, has_aux=True)(theta)
    return jnp.concatenate([jnp.stack([value, log_prior]), gradient]), l


class Objective:
    """4 · sum_contrast(l(θ), reference) + prior_weight · log prior(θ), as a function on NumPy arrays.

    With `use_log_likelihood` this is a log-posterior. With a bounded contrast and no prior it is what a
    competitor maximises against `reference`.
    """

    def __init__(
        self,
        model_data: ModelData,
        contrast: Contrast,
        reference: np.ndarray,
        prior_weight: float = 1.0,
    ) -> None:
        self.model_data, self.contrast = model_data, contrast
        self._is_posterior = bool(contrast.use_log_likelihood) and prior_weight == 1
        self._dtype = as_default_float(0).dtype
        self._latest: tuple[Any, Any] = None, None
        self._constant_args = contrast, as_default_float(reference), as_default_float(prior_weight)
        if len(reference) > 2000:  # beyond this, one transfer is cheaper than a copy for each call
            self._constant_args = jax.device_put(self._constant_args)

    @classmethod
    def for_competitor(
        cls, model_data: ModelData, contrast: Contrast, l: np.ndarray
    ) -> "Objective":
        """What a competitor of the density exp(l) maximises."""
        return cls(model_data, contrast, contrast.add_background(l, np), prior_weight=0)

    @classmethod
    def for_rho_posterior(
        cls, model_data: ModelData, contrast: Contrast, beta: float, log_density: np.ndarray
    ) -> "Objective":
        """The log of the ρ-posterior against one competitor, whose `log_density` has the background added."""
        return cls(
            model_data,
            contrast._replace(weights=as_default_float(contrast.weights * beta / 4)),
            log_density,
        )

    @classmethod
    def for_posterior(
        cls,
        model_data: ModelData,
        weights: np.ndarray,
        l: np.ndarray | None = None,
        prior_weight: float = 1.0,
    ) -> "Objective":
        """The log-posterior of weighted data, less a constant that makes it small near `l`."""
        reference = np.zeros(len(weights)) if l is None else get_baseline(l)
        return cls(
            model_data,
            make_contrast(weights, None, use_log_likelihood=True),
            reference,
            prior_weight,
        )

    def _call(self, theta: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """The latest result is kept, because a solver's end points are asked for more than once."""
        key = (
            (theta := theta.astype(self._dtype)).tobytes(),
            self.model_data.model.uses_safe_derivatives,
        )
        if key != self._latest[0]:
            self._latest = (
                key,
                evaluate_objective(self.model_data.model, theta, *self._constant_args),
            )
        return self._latest[1]

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        packed = np.asarray(self._call(theta)[0], float)
        return packed[0], packed[2:]

    def compute_terms(self, theta: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The value, the log-prior and l."""
        packed, l = self._call(theta)
        value, log_prior = np.asarray(packed)[:2]
        return float(value), float(log_prior), np.asarray(l, float)

    def compute_pointwise(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(self._call(theta)[1], float)

    def enable_safe_derivatives_if_needed(self, theta: np.ndarray) -> bool:
        """Switch the model to safe derivatives if it needs them at θ; say whether it did."""
        value, gradient = self(theta)
        has_overflow = is_finite_density(value) and not np.isfinite(gradient).all()
        return bool(has_overflow) and self.model_data.enable_safe_derivatives()

    def maximize(
        self, start: GaussianApproximation, max_steps: int = 100, tolerance: float = 1e-2
    ) -> SolverResult:
        """A local maximiser, by L-BFGS. A step is trusted up to half the sd of one observation."""
        best_value = -np.inf

        def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best_value
            # Safe derivatives are slower, so only a point that improves the value calls for them.
            if (value := self(theta)[0]) > best_value:
                best_value = value
                self.enable_safe_derivatives_if_needed(theta)
            return self(theta)

        return Lbfgs(max_steps, tolerance, np.sqrt(self.model_data.n) / 2).maximize(evaluate, start)

    def _compute_gradients(self, thetas: np.ndarray) -> np.ndarray:
        """A robust fit compiles the batched log-posterior anyway, and it is several times as fast."""
        if not (self._is_posterior and self.model_data.is_robust):
            return np.array([self(theta)[1] for theta in thetas])
        return Likelihood(self.model_data).compute_gradients(thetas, self.contrast.weights[None])

    @np.errstate(all="ignore")
    def _multiply_hessian(
        self,
        approximation: GaussianApproximation,
        z: np.ndarray,
        center_gradient: np.ndarray | None = None,
    ) -> np.ndarray:
        """−Hessian · each row of z: by central differences, or one-sided from `center_gradient`."""
        steps = PROBE_STEP * approximation.transform_step(z)
        if center_gradient is not None:
            return (
                approximation.transform_gradient(
                    center_gradient - self._compute_gradients(approximation.center + steps)
                )
                / PROBE_STEP
            )
        backward, forward = np.split(
            self._compute_gradients(approximation.center + np.r_[-steps, steps]), 2
        )
        return approximation.transform_gradient(backward - forward) / (2 * PROBE_STEP)

    def fit_diagonal(self, approximation: GaussianApproximation) -> GaussianApproximation:
        """A diagonal approximation that equilibrates the Hessian, from a few random directions."""
        approximation, rng = (
            GaussianApproximation(approximation.center, approximation.sd),
            np.random.default_rng(0),
        )
        for _ in range(8):
            signs = rng.choice([-1.0, 1.0], (4, len(approximation.center)))
            with np.errstate(all="ignore"):
                size = np.sqrt(np.mean(self._multiply_hessian(approximation, signs) ** 2, 0))
            size = np.nan_to_num(size, nan=1e3).clip(1e-2, 1e3)
            approximation = GaussianApproximation(
                approximation.center, approximation.factor / np.sqrt(size)
            )
            if size.min() > 0.1 and size.max() < 10:
                break
        return approximation

    def fit_laplace(
        self, approximation: GaussianApproximation, rounds: int = 10, is_one_sided: bool = False
    ) -> tuple[GaussianApproximation, bool]:
        """The approximation of the curvature at its center, and whether that is a proper mode.

        Differences over half a standard deviation also see the curvature of a kinked objective.
        An `is_one_sided` one, which is good enough to optimise in, takes half as many.
        """
        approximation, axes = approximation.to_dense(), np.eye(len(approximation.center))
        center_gradient, max_ratio = (
            (self(approximation.center)[1], 300) if is_one_sided else (None, 10)
        )
        for _ in range(rounds):
            hessian = self._multiply_hessian(approximation, axes, center_gradient)
            factor, values = whiten_factor(approximation.factor, hessian)
            approximation = GaussianApproximation(approximation.center, factor)
            if np.abs(values).min() > 1 / max_ratio and np.abs(values).max() < max_ratio:
                return approximation, bool(values.min() > 0)
        return approximation, False

    def maximize_and_fit_laplace(
        self, start: GaussianApproximation, reuse_radius: float = 0
    ) -> GaussianApproximation:
        """The approximation at the maximiser from `start`; or `start`, if that is no proper mode.

        A maximiser within `reuse_radius` sds keeps the curvature of `start`.
        """
        moved = start.move_to(self.maximize(start).theta)
        if np.linalg.norm(start.to_z(moved.center)) < reuse_radius:
            return moved
        approximation, is_proper = self.fit_laplace(moved, 3)
        return approximation if is_proper else start

    def compute_laplace_error(
        self, approximation: GaussianApproximation, rng: np.random.Generator
    ) -> float:
        """The upper-quartile error, in log-density, of the Normal approximation."""
        z = rng.standard_normal((12, len(approximation.center)))
        values = np.array([self(theta)[0] for theta in approximation.to_theta(z)])
        errors = np.abs(values - self(approximation.center)[0] + (z**2).sum(1) / 2)
        return float(np.sort(errors)[-4])

    def probe_pointwise(
        self, approximation: GaussianApproximation
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """l on both sides of the center, along each axis of the approximation."""
        for step in PROBE_STEP * approximation.to_dense().factor.T:
            yield (
                self.compute_pointwise(approximation.center + step),
                self.compute_pointwise(approximation.center - step),
            )
