"""Normal scores Φ⁻¹(F(y)) of NumPyro's families, in float64 and accurate far into both tails."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import special

Parameters = Mapping[str, np.ndarray]
_UNDERFLOW = 1e-250


class Family(NamedTuple):
    """`compute_normal_score(y, parameters)` is Φ⁻¹(P(Y ≤ y)), and `support` bounds the values."""

    compute_normal_score: Callable[[np.ndarray, Parameters], np.ndarray]
    support: tuple[float, float] = (-np.inf, np.inf)


def _compute_tail_score(tail: Callable, log_asymptote: Callable, *args: np.ndarray) -> np.ndarray:
    """Φ⁻¹(tail(*args)); where the probability underflows, from its leading asymptotic term."""
    z = special.ndtri(probability := tail(*args))
    if (rows := probability < _UNDERFLOW).any():
        z[rows] = special.ndtri_exp(log_asymptote(*(v[rows] for v in args)))
    return z


def compute_gamma_score(shape: np.ndarray, x: np.ndarray) -> np.ndarray:
    def log_kernel(a: np.ndarray, x: np.ndarray) -> np.ndarray:
        slope = abs(a + 1 - x)
        return special.xlogy(a, x) - x - special.gammaln(a) - np.log(slope)

    shape, x = np.broadcast_arrays(shape, x)
    z, is_upper = np.empty(x.shape), x > shape
    for rows, tail, sign in ((~is_upper, special.gammainc, 1), (is_upper, special.gammaincc, -1)):
        z[rows] = sign * _compute_tail_score(tail, log_kernel, shape[rows], x[rows])
    return z


def _compute_beta_score(a: np.ndarray, b: np.ndarray, logit: np.ndarray) -> np.ndarray:
    def log_kernel(a: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
        log_density = a * np.log(x) + b * np.log1p(-x) - special.betaln(a, b)
        ratio = x * (a + b) / (a + 1)
        return log_density - np.log(a) - np.log1p(-ratio)

    is_lower = logit < np.log(a / b)
    sign = np.where(is_lower, 1, -1)
    args = np.where(is_lower, a, b), np.where(is_lower, b, a), special.expit(sign * logit)
    return sign * _compute_tail_score(special.betainc, log_kernel, *np.broadcast_arrays(*args))


def _get_logits(p: Parameters) -> np.ndarray:
    return p["logits"] if "logits" in p else special.logit(p["probs"])


def _standardize(y: np.ndarray, p: Parameters) -> np.ndarray:
    return (y - p["loc"]) / p["scale"]


def _compute_student_score(y: np.ndarray, p: Parameters) -> np.ndarray:
    t = _standardize(y, p)
    return -np.sign(t) * special.ndtri(special.stdtr(p.get("df", 1.0), -np.abs(t)))


def _compute_laplace_score(y: np.ndarray, p: Parameters) -> np.ndarray:
    t = _standardize(y, p)
    return -np.sign(t) * special.ndtri_exp(-np.abs(t) - np.log(2))


def _compute_binomial_score(y: np.ndarray, p: Parameters) -> np.ndarray:
    z = _compute_beta_score(p["total_count"] - y, y + 1, -_get_logits(p))
    return np.where(y >= p["total_count"], np.inf, z)


def _compute_bernoulli_score(y: np.ndarray, p: Parameters) -> np.ndarray:
    logits = _get_logits(p)
    return np.sign(logits) * _compute_tail_score(special.expit, np.positive, -np.abs(logits))


def _compute_categorical_score(y: np.ndarray, p: Parameters) -> np.ndarray:
    """The categories in their own order. A rare one between two common ones has no extreme z."""
    log_p = special.log_softmax(p["logits"] if "logits" in p else np.log(p["probs"]), -1)
    is_above = np.arange(log_p.shape[-1]) > y[:, None]
    upper, lower = (
        special.logsumexp(np.where(m, log_p, -np.inf), -1) for m in (is_above, ~is_above)
    )
    return np.where(upper < lower, -special.ndtri_exp(upper), special.ndtri_exp(lower))


_POSITIVE = (0.0, np.inf)
FAMILIES: dict[tuple[type, ...], Family] = {
    (dist.Normal,): Family(_standardize),
    (dist.LogNormal,): Family(lambda y, p: _standardize(np.log(y), p), _POSITIVE),
    (dist.StudentT, dist.Cauchy): Family(_compute_student_score),
    (dist.Laplace,): Family(_compute_laplace_score),
    (dist.Logistic,): Family(lambda y, p: special.ndtri_exp(special.log_expit(_standardize(y, p)))),
    (dist.Gumbel,): Family(lambda y, p: special.ndtri_exp(-np.exp(-_standardize(y, p)))),
    (dist.Exponential,): Family(lambda y, p: -special.ndtri_exp(-p["rate"] * y), _POSITIVE),
    (dist.Weibull,): Family(
        lambda y, p: -special.ndtri_exp(-((y / p["scale"]) ** p["concentration"])), _POSITIVE
    ),
    (dist.Gamma, dist.Chi2): Family(
        lambda y, p: compute_gamma_score(p["concentration"], p["rate"] * y), _POSITIVE
    ),
    (dist.InverseGamma,): Family(
        lambda y, p: -compute_gamma_score(p["concentration"], p["rate"] / y), _POSITIVE
    ),
    (dist.Beta, dist.BetaProportion): Family(
        lambda y, p: _compute_beta_score(
            p["concentration1"], p["concentration0"], special.logit(y)
        ),
        (0.0, 1.0),
    ),
    (dist.Poisson,): Family(lambda y, p: -compute_gamma_score(y + 1, p["rate"]), _POSITIVE),
    (
        dist.GammaPoisson,
        dist.NegativeBinomial2,
        dist.NegativeBinomialLogits,
        dist.NegativeBinomialProbs,
    ): Family(
        lambda y, p: _compute_beta_score(p["concentration"], y + 1, np.log(p["rate"])), _POSITIVE
    ),
    (dist.BinomialLogits, dist.BinomialProbs): Family(_compute_binomial_score, _POSITIVE),
    (dist.BernoulliLogits, dist.BernoulliProbs): Family(_compute_bernoulli_score, (0.0, 1.0)),
    (dist.CategoricalLogits, dist.CategoricalProbs, dist.OrderedLogistic): Family(
        _compute_categorical_score, _POSITIVE
    ),
}


def find_family(distribution: type) -> Family | None:
    """The family of exactly this class; a subclass may have another density."""
    return next((family for kinds, family in FAMILIES.items() if distribution in kinds), None)
