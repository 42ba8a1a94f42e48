"""Smallest effective sample size per second, beside stock NumPyro NUTS on the Student-t rewrite.

python -m benchmarks.speed [--rows TEXT ...] [--kernel] [--gpu]

Every timing is a new process without a compilation cache. It starts after the imports and ends when
the draws are in NumPy. The refit is a second data set of the same shape in the same process.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS

import rhobayes_numpyro as rb
from tests.support import scenarios

linear = partial(scenarios.make_linear_case, share=0.05, shift=8)
groups = partial(scenarios.make_intercepts_case, share=0.05, shift=8)
ROWS = {
    "Linear, n = 200, d = 5": linear,
    "Linear, n = 10,000, d = 21": partial(linear, n=10_000, p=19),
    "Linear, correlated, n = 10,000, d = 21": partial(linear, n=10_000, p=19, correlation=0.9),
    "Linear, n = 80,000, d = 17": partial(linear, n=80_000, p=15),
    "Poisson, n = 300, d = 3": partial(scenarios.make_poisson_case, share=0.05, shift=10),
    "Poisson, correlated, n = 10,000, d = 11": partial(
        scenarios.make_poisson_case, n=10_000, p=10, share=0.05, shift=10, correlation=0.5
    ),
    "Logistic, n = 300, d = 3": partial(scenarios.make_logistic_case, n=300, points=1),
    "Logistic, n = 10,000, d = 11": partial(scenarios.make_logistic_case, n=10_000, p=10, points=2),
    "Hierarchical, n = 300, d = 34": groups,
    "Hierarchical, n = 10,000, d = 104": partial(groups, n=10_000, groups=100),
}
GPU_ROWS = {
    "Linear, n = 1,000,000, d = 21": partial(linear, n=1_000_000, p=19),
    "Linear, n = 10,000,000, d = 21": partial(linear, n=10_000_000, p=19),
}


def make_stock_runner(kernel, method):
    mcmc = MCMC(
        kernel,
        num_warmup=1000,
        num_samples=1000,
        num_chains=4,
        chain_method=method,
        progress_bar=False,
    )

    def run(data):
        kernel._init_fn = None  # or a second vectorized run of stock NUTS fails
        mcmc.run(
            jax.random.key(0), **{k: jnp.asarray(v) if np.ndim(v) else v for k, v in data.items()}
        )
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    return run


def measure_rates(row, who, method):
    """(bulk, tail) effective draws a second, cold and on a refit."""
    warnings.simplefilter("ignore")
    cases = [(ROWS | GPU_ROWS)[row](np.random.default_rng([7, i])) for i in range(2)]
    model = cases[0].model
    if who == "sample":

        def run(data):
            return {
                k: v.values for k, v in rb.sample(model, data, progress_bar=False).posterior.items()
            }
    else:
        kernels = {
            "peer": NUTS(cases[0].make_student_model() or model),
            "plain": NUTS(model),
            "kernel": rb.RhoNUTS(model),
        }
        run = make_stock_runner(kernels[who], method)
    rates = []
    for case in cases:
        start = time.perf_counter()
        draws = run(case.data)
        seconds = time.perf_counter() - start
        columns = np.concatenate(
            [v.reshape(4, 1000, -1) for k, v in draws.items() if k != "nu"], -1
        ).transpose(2, 0, 1)
        sizes = array_stats.ess(columns), array_stats.ess(columns, method="tail", prob=(0.05, 0.95))
        rates.append([float(size.min() / seconds) for size in sizes] + [seconds])
    return rates


def measure_fastest(row, who, methods):
    """Rows are cold and refit; columns are bulk rate, tail rate and seconds, of the best method."""
    runs = []
    for method in methods:
        env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        env["JAX_NUM_CPU_DEVICES"] = "4" if method == "parallel" else "1"
        command = [sys.executable, "-m", "benchmarks.speed", "--one", row, who, method]
        runs.append(
            json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
        )
    return np.array([max((run[i] for run in runs), key=lambda rates: rates[0]) for i in range(2)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="*", default=[""], help="keep the rows with any of this text"
    )
    parser.add_argument("--methods", nargs="*", default=["parallel", "vectorized", "sequential"])
    parser.add_argument(
        "--kernel", action="store_true", help="RhoNUTS beside NUTS on the unchanged model"
    )
    parser.add_argument("--gpu", action="store_true", help="the rows of a million and more")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(measure_rates(*options.one)))
    methods = ["vectorized"] if options.gpu else options.methods
    print(
        "| Model | Ours, cold | Peer, cold | Ratio (tail) | Ours, refit | Peer, refit | Ratio (tail) |"
    )
    print("|---" * 7 + "|")
    for row in GPU_ROWS if options.gpu else ROWS:
        if any(text in row for text in options.rows):
            ours = (
                measure_fastest(row, "kernel", methods)
                if options.kernel
                else measure_fastest(row, "sample", ["none"])
            )
            peer = measure_fastest(row, "plain" if options.kernel else "peer", methods)
            cells = [
                f"{a[0]:,.0f} ({a[2]:.2f} s) | {b[0]:,.0f} ({b[2]:.1f} s) | "
                f"{a[0] / b[0]:.1f} ({a[1] / b[1]:.1f})"
                for a, b in zip(ours, peer, strict=True)
            ]
            print("|", " | ".join([row, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
