"""The bounds of Baraud and Birgé (2020), with the constants of their equation 15."""

import math
from typing import NamedTuple

from ..errors import ModelError
from ..validation import check_count, check_positive

_C0, _C1, _C2, _C3, _C5, _C6 = 1e3, 15.0, 16.0, 0.62, 16e-3, 7e4


def _compute_vc_epsilon(n: int, dimension: int, log_ratio: float) -> float:
    return (
        11
        * _C0
        / 4
        * math.sqrt((1 + math.log(2) / math.log(math.e * n)) * dimension / n)
        * log_ratio**1.5
    )


def compute_paper_penalty(n: int, parameters: int, beta: float) -> float:
    """pen(m) of section 8.3, for an exponential family with m + 1 parameters."""
    epsilon = _compute_vc_epsilon(n, parameters + 2, math.log(math.e * n))
    return _C5 * n * epsilon**2 + (_C6 + 1 / beta) * parameters * math.log(2)


class Bounds(NamedTuple):
    """With probability `confidence`, the ball of this `radius` about the truth has posterior `mass`."""

    epsilon: float
    radius: float
    confidence: float
    mass: float

    @property
    def informative(self) -> bool:
        return self.radius < 1

    def __str__(self) -> str:
        claim = (
            f"With probability at least {self.confidence:.3g}, the ρ-posterior puts at least "
            f"{self.mass:.3g} of its mass within Hellinger distance {self.radius:.3g} of the truth "
            f"(ε_n ≤ {self.epsilon:.3g})."
        )
        return (
            claim
            if self.informative
            else f"{claim} No distance exceeds 1, so this bound says nothing."
        )


def bounds(
    n: int,
    *,
    eta: float,
    size: int | None = None,
    vc_dimension: int | None = None,
    misfit: float = 0.0,
    xi: float = 3.0,
    xi_prime: float = 3.0,
    beta: float = 4.0,
) -> Bounds:
    """The concentration bound of Theorem 1 of Baraud and Birgé (2020).

    Parameters
    ----------
    n
        The number of observations.
    eta
        The prior's radius at a point of the model.
    size
        The number of points of a finite model (Proposition 4).
    vc_dimension
        Of the model, if it has no `size` (Proposition 6).
    misfit
        The Hellinger distance of that point from the truth.
    xi, xi_prime
        The confidence is 1 − exp(−`xi`), and the posterior mass 1 − exp(−`xi_prime`).
    beta
        The inverse temperature.

    Returns
    -------
    Bounds
        The radius of the ball that has that mass.

    Raises
    ------
    ModelError
        If a value is out of range, or not exactly one of `size` and `vc_dimension` is given.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> rb.bounds(1000, eta=0.05, size=100).informative
    False
    """
    check_count("n", n)
    for name, value in (("xi", xi), ("xi_prime", xi_prime), ("beta", beta)):
        check_positive(name, value)
    if not (0 <= eta <= 1 and 0 <= misfit <= 1):
        raise ModelError(
            f"eta and misfit are distances between 0 and 1; got {eta!r} and {misfit!r}."
        )
    if size is not None and vc_dimension is None:
        check_count("size", size)
        epsilon = math.sqrt(_C0 / 3 * min(math.sqrt(2) * _C0 * math.log(2 * size**2) / n, 1))
    elif vc_dimension is not None and size is None:
        check_count("vc_dimension", vc_dimension)
        epsilon = _compute_vc_epsilon(
            n, min(vc_dimension, n), math.log(math.e * n / min(vc_dimension, n))
        )
    else:
        raise ModelError("Give either size, for a finite model, or vc_dimension, but not both.")
    deviation = 3.5 * max(375, beta**-0.5) * math.sqrt((xi + xi_prime + 2.61) / n)
    radius = _C1 * misfit + _C2 * eta + _C3 * epsilon + deviation
    return Bounds(epsilon, radius, -math.expm1(-xi), -math.expm1(-xi_prime))
