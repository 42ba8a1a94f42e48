"""Whether draws agree with a reference, up to their Monte Carlo error."""

import numpy as np
from arviz_stats.base import array_stats

ERROR_MULTIPLE = 4.5  # standard errors; a correct comparison exceeds it once in 150,000
MAX_ERROR = 0.05  # in sds; a larger Monte Carlo error would let a wrong posterior pass


def summarize_draws(draws):
    """The mean and the sd of each element, and their Monte Carlo errors.

    `draws` have the leading axes (chain, draw), or are one chain of scalars.
    """
    draws = np.atleast_2d(np.asarray(draws, float))
    draws = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    errors = [array_stats.mcse(draws, method=method) for method in ("mean", "sd")]
    return np.array([draws.mean((1, 2)), draws.std((1, 2))]), np.array(errors)


def assert_moments(draws, mean, sd, bias=0.01):
    """`bias` is the error of the reference `mean` and `sd` themselves, in sds."""
    moments, errors = summarize_draws(draws)
    assert errors.max() < MAX_ERROR * sd
    np.testing.assert_array_less(
        np.abs(moments - [[mean], [sd]]), ERROR_MULTIPLE * errors + bias * sd
    )


def assert_mean(draws, expected, tolerance):
    """For a reference that the posterior mean need only be near, such as a true value.

    The `tolerance` must hold `ERROR_MULTIPLE` Monte Carlo errors, so that no seed decides the test.
    """
    (means, _), (errors, _) = summarize_draws(draws)
    np.testing.assert_array_less(ERROR_MULTIPLE * errors, tolerance)
    np.testing.assert_array_less(np.abs(means - np.ravel(expected)), tolerance)


def _pair_sites(draws, reference):
    """Both fits' draws of each site. Scales with Cauchy tails have no moments, so they become logarithms."""
    assert (names := set(reference) & set(draws))
    for name in sorted(names):
        is_heavy_tailed = name in ("local", "tau") and "local" in reference
        yield [np.log(one[name]) if is_heavy_tailed else one[name] for one in (draws, reference)]


def _compare_moments(draws, reference):
    """The differences of the means and of the sds, and their errors, in the reference's sds."""
    parts = []
    for pair in _pair_sites(draws, reference):
        (moments, errors), (expected, reference_errors) = map(summarize_draws, pair)
        varies = expected[1] > 1e-6
        part = np.array([moments - expected, np.hypot(errors, reference_errors)])
        parts.append(part[..., varies] / expected[1, varies])
    return np.concatenate(parts, -1)


def measure_disagreement(draws, reference):
    """The largest shift of a mean, in reference sds, and the sd ratio that is farthest from 1."""
    shifts, changes = _compare_moments(draws, reference)[0]
    return np.abs(shifts).max(), 1 + max(changes, key=abs)


def assert_same_posterior(draws, reference, mean_bias=0.03, sd_bias=0.02):
    """Both are dicts by site. The biases are how far the posteriors themselves may differ, in sds."""
    differences, errors = _compare_moments(draws, reference)
    assert np.median(errors) < 2**0.5 * MAX_ERROR
    np.testing.assert_array_less(
        np.abs(differences), ERROR_MULTIPLE * errors + [[mean_bias], [sd_bias]]
    )


def assert_converged(result):
    for values in result.posterior.values():
        assert np.all(array_stats.rhat(values.values, chain_axis=0, draw_axis=1) <= 1.01)
    assert result.sample_stats.diverging.mean() < 0.01
