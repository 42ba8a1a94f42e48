"""The paper's posterior where it is hard: far outliers, and supports that move.

python -m benchmarks.literal {supremum,uniform,rate}
"""

import sys
import time
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats

import rhobayes_numpyro as rb
from tests.support import scenarios
from tests.support.reference import search_supremum

NO_BACKGROUND = {"rho": rb.Rho(background=None), "progress_bar": False}


def measure_supremum():
    for n, p in ((200, 3), (500, 19)):
        rng = np.random.default_rng(0)
        case = scenarios.make_linear_case(rng, n=n, p=p, share=0.1, shift=50)
        start = time.perf_counter()
        fit = rb.sample(case.model, case.data, **NO_BACKGROUND)
        seconds, found = time.perf_counter() - start, fit.posterior
        draws = np.concatenate(
            [found.b, found.a.values[..., None], np.log(found.sigma.values[..., None])], -1
        )
        A, psi = np.c_[case.data["X"], np.ones(n)], fit.sample_stats.psi.values[:, ::100].ravel()
        hard = [
            search_supremum(A, case.data["y"], t.astype(float), rng)
            for t in draws[:, ::100].reshape(-1, p + 2)
        ]
        print(
            f"n = {n}, d = {p + 2}: {fit.attrs['competitor']}, {seconds:.0f} s, smallest ESS "
            f"{array_stats.ess(draws, chain_axis=0, draw_axis=1).min():.0f}, "
            f"R-hat {array_stats.rhat(draws, chain_axis=0, draw_axis=1).max():.3f}, "
            f"σ {float(found.sigma.mean()):.2f}, mean gap {np.mean(4 * np.maximum(hard - psi, 0)):.4f} "
            f"(own check {fit.attrs['sup_gap']:.4f})",
            flush=True,
        )


def _measure_rmse(model, make, sets):
    fits = (
        rb.sample(
            model,
            make(np.random.default_rng([3, i])),
            num_samples=250,
            num_warmup=150,
            **NO_BACKGROUND,
        )
        for i in range(sets)
    )
    return np.sqrt(
        np.mean([(float(v.mean()) - 1) ** 2 for fit in fits for v in fit.posterior.values()])
    )


def measure_uniform(sets=100):
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("t", dist.Pareto(0.5, 1))), obs=y)

    rmse = _measure_rmse(
        model, lambda rng: (rng.random(200) + 100.5 * scenarios.mark_first_rows(200, 0.1),), sets
    )
    print(f"U(0, 1) with 10% near 101, n = 200, {sets} data sets: RMSE {rmse:.4f}")


def measure_rate(sets=20):
    def model(x, y):
        mean = numpyro.sample("a", dist.Normal(0, 5)) + numpyro.sample("b", dist.Normal(0, 5)) * x
        numpyro.sample("y", dist.Uniform(mean - 1, mean + 1), obs=y)

    def make(rng, n):
        x = rng.uniform(-1, 1, n)
        return x, 1 + x + rng.uniform(-1, 1, n) + 20 * scenarios.mark_first_rows(n, 0.05)

    sizes = (100, 400, 1600, 3200)
    errors = [_measure_rmse(model, lambda rng, n=n: make(rng, n), sets) for n in sizes]
    print(
        "Uniform noise, RMSE by n:",
        {n: round(float(e), 5) for n, e in zip(sizes, errors, strict=True)},
    )
    print(f"Slope of log RMSE on log n: {np.polyfit(np.log(sizes), np.log(errors), 1)[0]:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", rb.RhoWarning)
    {"supremum": measure_supremum, "uniform": measure_uniform, "rate": measure_rate}[sys.argv[1]]()
