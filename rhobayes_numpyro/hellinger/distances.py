"""Distances between two NumPyro distributions, in double precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..errors import ModelError, emit_warnings
from ..model.density import is_discrete, log_density, unwrap_distribution
from ..model.parameters import CENSORING
from .affinities import compute_closed_h2, sample_h2
from .quadrature import integrate_pair

_DRAW_COUNT = 40_000


def to_float64(tree: Any) -> Any:
    """Under `jax.enable_x64`, the tree with its floats widened."""

    def widen(leaf: Any) -> Any:
        return (
            jnp.asarray(leaf, float)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            else leaf
        )

    return jax.tree.map(widen, tree)


def _check_distributions(p: dist.Distribution, q: dist.Distribution) -> None:
    for fn in (p, q):
        if not isinstance(fn, dist.Distribution):
            raise ModelError(f"Expected a NumPyro distribution; got {type(fn).__name__}.")
        if isinstance(unwrap_distribution(fn), dist.Delta):
            raise ModelError(
                "A Delta has no density. Give it a little spread, or use a Categorical."
            )
        if isinstance(unwrap_distribution(fn), CENSORING):
            raise ModelError(
                f"A {type(unwrap_distribution(fn)).__name__} scores given rows and has no "
                "limits of its own, so it "
                "is not one distribution. Pass its base_dist, or use Geometry with the data."
            )
    if p.event_shape != q.event_shape:
        raise ModelError(
            f"The event shapes {p.event_shape} and {q.event_shape} differ; make them equal."
        )


def _compute_mean_and_error(terms: Any) -> tuple[np.ndarray, np.ndarray]:
    terms = np.asarray(terms)
    with np.errstate(invalid="ignore"):
        return terms.mean(0), terms.std(0) / np.sqrt(len(terms))


def _compute_h2(p: dist.Distribution, q: dist.Distribution) -> tuple[np.ndarray, np.ndarray]:
    _check_distributions(p, q)
    if is_discrete(p) != is_discrete(q):
        ones = np.ones(np.broadcast_shapes(p.batch_shape, q.batch_shape))
        return ones, 0 * ones
    with jax.enable_x64(True):
        p, q = to_float64(p), to_float64(q)
        if (value := compute_closed_h2(p, q)) is not None:
            return np.asarray(value), np.zeros(value.shape)
        if found := integrate_pair(p, q, lambda a, b: (np.exp(a / 2) - np.exp(b / 2)) ** 2 / 2):
            a, b = np.sqrt(found.missed)  # their affinity there lies between 0 and a b
            h2, error = found.value + (a - b) ** 2 / 2, found.error + a * b
        else:
            h2, error = _compute_mean_and_error(sample_h2(p, q, jax.random.key(0), _DRAW_COUNT))
    return np.clip(h2, 0, 1), error


def hellinger(
    p: dist.Distribution, q: dist.Distribution, *, return_error: bool = False
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """The Hellinger distance h, where h² = ½ ∫ (√p − √q)².

    It is a closed form, a quadrature (scalar events) or a Monte Carlo mean.

    Parameters
    ----------
    p, q
        NumPyro distributions with one event shape.
    return_error
        Whether to return the error too: 0, the quadrature's estimate, or the standard error.

    Returns
    -------
    numpy.ndarray
        A value for each element of the batch; with `return_error`, a pair of it and its error.

    Raises
    ------
    ModelError
        If `p` or `q` is a Delta or is censored, or their event shapes differ.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import rhobayes_numpyro as rb
    >>> round(float(rb.hellinger(dist.Normal(0, 1), dist.Normal(1, 1))), 3)
    0.343
    """
    h2, error = _compute_h2(p, q)
    h = np.sqrt(h2)
    return (h[()], (np.sqrt(h2 + error) - h)[()]) if return_error else h[()]


def affinity(
    p: dist.Distribution, q: dist.Distribution, *, return_error: bool = False
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """The Hellinger affinity ∫ √(p q) = 1 − h².

    Parameters
    ----------
    p, q
        NumPyro distributions with one event shape.
    return_error
        Whether to return the error too: 0, the quadrature's estimate, or the standard error.

    Returns
    -------
    numpy.ndarray
        A value for each element of the batch; with `return_error`, a pair of it and its error.

    Raises
    ------
    ModelError
        If `p` or `q` is a Delta or is censored, or their event shapes differ.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import rhobayes_numpyro as rb
    >>> round(float(rb.affinity(dist.Normal(0, 1), dist.Normal(1, 1))), 3)
    0.882
    """
    h2, error = _compute_h2(p, q)
    return ((1 - h2)[()], error[()]) if return_error else (1 - h2)[()]


def _compute_kl_terms(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(
        np.isneginf(a),
        0,
        np.where(np.isneginf(b) & (a > -700), np.inf, np.exp(a) * np.nan_to_num(a - b)),
    )


def _compute_closed_kl(p: dist.Distribution, q: dist.Distribution) -> np.ndarray | None:
    """NumPyro's, but not its series for a Kumaraswamy, nor where it assumes one support."""
    categorical = dist.CategoricalProbs | dist.CategoricalLogits
    sizes = {
        fn.probs.shape[-1] for fn in map(unwrap_distribution, (p, q)) if isinstance(fn, categorical)
    }
    if len(sizes) > 1 or isinstance(unwrap_distribution(p), dist.Kumaraswamy):
        return None
    try:
        return np.asarray(dist.kl_divergence(p, q))
    except NotImplementedError:
        return None


def _compute_kl(p: dist.Distribution, q: dist.Distribution) -> tuple[np.ndarray, np.ndarray]:
    shape = np.broadcast_shapes(p.batch_shape, q.batch_shape)
    if (value := _compute_closed_kl(p, q)) is not None:
        return value, np.zeros(value.shape)
    if is_discrete(p) != is_discrete(q):
        return np.full(shape, np.inf), np.zeros(shape)
    if not (found := integrate_pair(p, q, _compute_kl_terms)):
        x = p.expand(shape).sample(jax.random.key(0), (_DRAW_COUNT,))
        return _compute_mean_and_error(log_density(p, x) - log_density(q, x))
    unknown = (found.missed[0] > 1e-4) & np.isfinite(found.value)
    if unknown.any():
        emit_warnings(
            [
                f"{found.missed[0].max():.2%} of p lies too near a pole to integrate, so this KL is "
                "incomplete. Transform both distributions to put the pole at 0 or at infinity."
            ]
        )
    return found.value, np.where(unknown, np.inf, found.error + 40 * found.missed[0])


def kl(
    p: dist.Distribution, q: dist.Distribution, *, return_error: bool = False
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """The Kullback-Leibler divergence ∫ p log(p / q).

    Parameters
    ----------
    p, q
        NumPyro distributions with one event shape.
    return_error
        Whether to return the error too: 0, the quadrature's estimate, or the standard error.

    Returns
    -------
    numpy.ndarray
        A value for each element of the batch; with `return_error`, a pair of it and its error.

    Raises
    ------
    ModelError
        If `p` or `q` is a Delta or is censored, or their event shapes differ.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import rhobayes_numpyro as rb
    >>> round(float(rb.kl(dist.Normal(0, 1), dist.Normal(1, 1))), 3)
    0.5
    """
    _check_distributions(p, q)
    with jax.enable_x64(True):
        value, error = _compute_kl(to_float64(p), to_float64(q))
    return (value[()], error[()]) if return_error else value[()]
