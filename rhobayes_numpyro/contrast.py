"""The bounded contrast on arrays of log-densities (Baraud and Birgé 2020, equations 4 and 5)."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .numerics.arrays import Array, as_default_float

# Each observation's term is within 1e-17 of ±1 beyond this log-ratio, and exp of it fits float32.
_MAX_LOG_RATIO = 80.0


def get_max_log_density() -> float:
    """The finite stand-in for an infinite log-density, in the working precision."""
    return float(np.finfo(jax.dtypes.canonicalize_dtype(float)).max) / 16


def is_finite_density(l: np.ndarray | float) -> np.ndarray:
    """Whether a log-density is neither NaN, nor infinite, nor clipped from infinity."""
    return np.abs(l) < 1e30


def clip_log_density(l: Array, xp: ModuleType = jnp) -> Array:
    """Make ±inf finite and NaN a zero density, so that 0/0 and ∞/∞ are ratios of one."""
    return xp.where(
        l > -get_max_log_density(), xp.minimum(l, get_max_log_density()), -get_max_log_density()
    )


@jax.custom_jvp
def _compute_psi_term(log_ratio: jax.Array, floor_ratio: jax.Array) -> jax.Array:
    """ψ(a) = (a − 1)/(a + 1) at a = √(exp(log_ratio) + floor_ratio)."""
    return _compute_psi_term_and_slope(log_ratio, floor_ratio)[0]


def _compute_psi_term_and_slope(
    log_ratio: jax.Array, floor_ratio: jax.Array
) -> tuple[jax.Array, jax.Array]:
    ratio = jnp.exp(jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    a = jnp.sqrt(ratio + floor_ratio)
    return (a - 1) / (a + 1), ratio / (a * (a + 1) ** 2)


@_compute_psi_term.defjvp
def _differentiate_psi_term(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    term, slope = _compute_psi_term_and_slope(*primals)
    return term, slope * tangents[0]


class Contrast(NamedTuple):
    """Each observation's term in the contrast of two densities.

    `log_floor` is log δ, −inf where there is no background. `weights` multiply the terms, and are 0 for
    masked entries. `use_log_likelihood` swaps the bounded term for a quarter of the log-ratio,
    which at β = 4 is ordinary Bayes; it is a value and not a type, so that both share one compiled
    program.
    """

    log_floor: Array
    weights: Array
    use_log_likelihood: Array = False

    def add_background(self, l: Array, xp: ModuleType = jnp) -> Array:
        """log(t + δ)."""
        return xp.logaddexp(clip_log_density(l, xp), self.log_floor)

    def sum_contrast(self, l: jax.Array, reference: jax.Array) -> jax.Array:
        """Σ_i w_i ψ(√((t_i + δ_i) / exp(reference_i))): how far the density t = exp(l) exceeds another.

        `reference` already has the background added. The result is differentiable in `l` alone, and
        antisymmetric: Ψ(X, t, t') = sum_contrast(l', add_background(l)) = −sum_contrast(l,
        add_background(l')).
        """
        reference = jax.lax.stop_gradient(reference)
        log_ratio = clip_log_density(l) - reference
        terms = _compute_psi_term(log_ratio, jnp.exp(self.log_floor - reference))
        return jnp.sum(
            self.weights * jnp.where(self.use_log_likelihood, log_ratio / 4, terms), axis=-1
        )


def make_contrast(
    weights: np.ndarray, log_floor: np.ndarray | None, use_log_likelihood: bool = False
) -> Contrast:
    """A contrast of NumPy arrays in the working precision."""
    log_floor = np.full(len(weights), -np.inf) if log_floor is None else log_floor
    return Contrast(
        as_default_float(log_floor), as_default_float(weights), np.asarray(use_log_likelihood)
    )


def get_baseline(l: np.ndarray) -> np.ndarray:
    """`l` where that is a usable baseline for a plain log-ratio, and 0 elsewhere."""
    return np.where(np.abs(clip_log_density(l, np)) < 1e4, l, 0)
