"""How often `select`, and ordinary LOO, pick the true degree of a polynomial among gross outliers.

python -m benchmarks.selection [SETS]
"""

import sys
import warnings
from collections import Counter

import arviz as az
import numpy as np

import rhobayes_numpyro as rb
from tests.support.models import make_polynomial_model


def main(sets=50):
    warnings.simplefilter("ignore")
    models, picks = (
        {k: make_polynomial_model(k) for k in (1, 2, 3, 4)},
        {"select": Counter(), "LOO": Counter()},
    )
    for seed in range(sets):
        rng = np.random.default_rng([8, seed])
        x, gross = rng.uniform(-2, 2, 200), rng.choice([-1, 1], 200) * rng.uniform(10, 30, 200)
        data = {
            "x": x,
            "y": 1 - x + 0.5 * x**2 + rng.normal(size=200) + gross * (np.arange(200) < 20),
        }
        picks["select"][
            rb.select(models, data, seed=seed, progress_bar=False).probabilities.idxmax()
        ] += 1
        fits = {
            str(k): rb.sample(m, data, rho=False, seed=seed, progress_bar=False)
            for k, m in models.items()
        }
        picks["LOO"][int(az.compare(fits).index[0])] += 1
    for name, counts in picks.items():
        print(
            f"{name}: true degree 2 in {counts[2] / sets:.0%} of {sets} data sets; "
            f"picks {dict(sorted(counts.items()))}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
