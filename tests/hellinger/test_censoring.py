import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import rhobayes_numpyro as rb
from rhobayes_numpyro.hellinger.censoring import estimate_limits
from tests.support.models import NOISE


@pytest.mark.parametrize(
    ("wrapper", "sign"), [(dist.RightCensoredDistribution, 1), (dist.LeftCensoredDistribution, -1)]
)
def test_the_distance_between_censored_normals_has_an_atom_at_the_limit(wrapper, sign):
    def model(y):
        base = dist.Normal(numpyro.sample("mu", dist.Normal()))
        numpyro.sample("y", wrapper(base, sign * y >= -0.3), obs=y)

    geometry = rb.Geometry(model, (sign * NOISE.clip(max=-0.3),))
    below = np.exp(-(0.4**2) / 8) * stats.norm(0.2).cdf(-0.3)
    atom = np.sqrt(stats.norm.sf(-0.3) * stats.norm(0.4).sf(-0.3))
    found = geometry.distance({"mu": 0.0}, {"mu": sign * 0.4})
    assert found == pytest.approx(np.sqrt(1 - below - atom), rel=0.02)


def test_limits_under_random_censoring_have_the_censoring_distribution():
    times, limits = np.random.default_rng(0).exponential(size=(2, 4000))
    values = np.minimum(times, limits)
    found = estimate_limits(values, limits < times, np.ones(4000))
    assert (found >= values).all() and stats.kstest(found, "expon").statistic < 0.04


def test_a_censored_distribution_alone_has_no_distance():
    censored = dist.RightCensoredDistribution(dist.Normal(), True)
    with pytest.raises(rb.ModelError, match="base_dist, or use Geometry"):
        rb.hellinger(censored, dist.Normal())
