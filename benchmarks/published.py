"""`variational` on the Gaussian and Poisson rows of Khribch and Alquier (arXiv 2601.07325), n = 200.

python -m benchmarks.published
"""

import time
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist

import rhobayes_numpyro as rb
from tests.support.scenarios import mark_first_rows


def gaussian(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("t", dist.Normal(0, 10))), obs=y)


def poisson(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("t", dist.LogNormal(0, 3))), obs=y)


ROWS = [  # model, true value, share of outliers, their published RMSE
    (gaussian, 0, 0.05, 0.227),
    (gaussian, 0, 0.1, 0.421),
    (poisson, 3, 0.0, 0.529),
    (poisson, 3, 0.1, 0.202),
    (poisson, 3, 0.2, 0.879),
]


def main(sets=100):
    warnings.simplefilter("ignore", rb.RhoWarning)
    print(
        "| Data | Their RMSE | Our RMSE | Over the oracle's | Median refit (s) |\n"
        + "|---" * 5
        + "|"
    )
    for model, truth, share, theirs in ROWS:
        results, bad = [], mark_first_rows(200, share)
        for seed in range(sets):
            rng = np.random.default_rng([6, seed])
            y = rng.normal(8.0 * bad) if model is gaussian else rng.poisson(3 + 27 * bad)
            start = time.perf_counter()
            ours = float(rb.variational(model, (y,), progress_bar=False).posterior.t.mean())
            results.append([ours - truth, y[~bad].mean() - truth, time.perf_counter() - start])
        errors, seconds = np.sqrt(np.mean(np.square(results), 0)), np.median(results, 0)[2]
        print(
            f"| {model.__name__.title()}, {share:.0%} | {theirs} | {errors[0]:.3f} | "
            f"{errors[0] / errors[1]:.2f} | {seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
