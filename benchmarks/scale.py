"""Costs that are not effective sample sizes: one gradient, large n and d, and every other function.

python -m benchmarks.scale {gradient,large,wide,functions,variational}
"""

import multiprocessing
import resource
import sys
import time
import timeit
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.util import initialize_model, potential_energy

import rhobayes_numpyro as rb
from tests.support import scenarios

QUIET = {"progress_bar": False}


def time_call(function, *args, **kwargs):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return result, time.perf_counter() - start


def measure_gradient():
    """One gradient of the potential over one of NumPyro's, with the data as arguments in both."""
    for make in (
        scenarios.make_linear_case,
        scenarios.make_poisson_case,
        scenarios.make_logistic_case,
    ):
        case = make(np.random.default_rng(0), n=100_000, p=19)
        data = jax.tree.map(jnp.asarray, case.data)
        found = rb.potential(case.model, data)
        ours = jax.jit(jax.value_and_grad(found.potential_fn))
        plain = jax.jit(
            jax.value_and_grad(lambda z, data, m=case.model: potential_energy(m, (), data, z))
        )
        calls = [
            lambda f=f, a=a: jax.block_until_ready(f(*a))
            for f, a in ((ours, (found.init_params,)), (plain, (found.init_params, data)))
        ]
        times = np.median(
            [[timeit.timeit(call, number=50) / 50 for call in calls] for _ in range(9)], 0
        )
        print(f"{case.model.__name__}: {times[0] * 1e3:.2f} ms, {times[0] / times[1]:.2f} of plain")


def _compare_with_least_squares(n, p):
    case = scenarios.make_linear_case(np.random.default_rng(0), n=n, p=p, share=0.05, shift=10)
    fit, seconds = time_call(rb.sample, case.model, case.data, **QUIET)
    flagged = (rb.outliers(fit).probability > 0.5).sum()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    clean = case.drop_outliers()
    A = np.c_[clean["X"], np.ones(len(clean["y"]))]
    coefficients, (residual,), *_ = np.linalg.lstsq(A, clean["y"])
    sigma = np.sqrt(residual / (len(A) - p - 1))
    sd = sigma * np.r_[np.sqrt(np.diag(np.linalg.inv(A.T @ A))), 1 / np.sqrt(2 * (len(A) - p - 1))]
    draws = np.concatenate(
        [fit.posterior[k].values.reshape(4000, -1) for k in ("b", "a", "sigma")], 1
    ).astype(float)
    shift, ratio = np.abs(draws.mean(0) - np.r_[coefficients, sigma]) / sd, draws.std(0) / sd
    print(
        f"n = {n:,}, d = {p + 2}: {seconds:.0f} s, {peak:.2f} GB; "
        f"{flagged:,} flagged of {case.is_outlier.sum():,} outliers; "
        f"means within {shift.max():.2f} sd of the oracle, "
        f"sds {ratio.min():.2f} to {ratio.max():.2f} of it"
    )


def measure_large():
    for n in (10_000, 100_000, 1_000_000):
        _compare_with_least_squares(n, 19)


def measure_wide():
    _compare_with_least_squares(8_000, 998)


_OUTLIERS = {"n": 100_000, "share": 0.05, "shift": 10}
_REGULAR = {
    "Linear, n = 200, d = 5": partial(scenarios.make_linear_case, share=0.05, shift=10),
    "Location, d = 2": partial(scenarios.make_location_case, **_OUTLIERS),
    "Linear, d = 5": partial(scenarios.make_linear_case, **_OUTLIERS),
    "Linear, d = 21": partial(scenarios.make_linear_case, p=19, **_OUTLIERS),
    "Poisson, d = 10": partial(scenarios.make_poisson_case, p=9, **_OUTLIERS),
    "Logistic, d = 10": partial(scenarios.make_logistic_case, n=100_000, p=9),
    "Gamma, d = 4": partial(scenarios.make_gamma_case, **_OUTLIERS),
}


def _time_fits(row, function, options):
    """In this process: the seconds of a first fit and of refits, and each fit's moments."""
    seconds, moments = [], []
    for seed in range(100, 103 if options.get("rho") else 108):  # without a background it is slow
        case = _REGULAR[row](np.random.default_rng(seed))
        fit, taken = time_call(function, case.model, case.data, seed=seed, **options, **QUIET)
        draws = fit.posterior.to_stacked_array("element", ["chain", "draw"]).astype(float)
        seconds.append(taken)
        moments.append([draws.mean(("chain", "draw")), draws.std(("chain", "draw"))])
    return seconds[0], np.median(seconds[1:]), *np.swapaxes(moments, 0, 1)


def _time_first_gradient(row):
    """The seconds that stock NumPyro takes to start a model and compile one gradient."""
    case = _REGULAR[row](np.random.default_rng(0))
    start = time.perf_counter()
    info = initialize_model(jax.random.key(0), case.model, model_kwargs=case.data)
    jax.block_until_ready(jax.jit(jax.grad(info.potential_fn))(info.param_info.z))
    return time.perf_counter() - start


def measure_variational():
    """Each function in a new process. Unless a row says otherwise, n = 100,000."""
    print(
        "| Model | Cold (s) | Ratio | Refit (s) | Ratio | Means (sd) | Sds |\n" + "|---" * 7 + "|"
    )
    rows = [(row, "", {}) for row in _REGULAR] + [
        ("Linear, d = 5", ", `rho=False`", {"rho": False}),
        ("Linear, d = 5", ", no background", {"rho": rb.Rho(background=None)}),
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row, note, options in rows:
            cold, refit, mean, sd = pool.apply(_time_fits, (row, rb.variational, options))
            their_cold, their_refit, their_mean, their_sd = pool.apply(
                _time_fits, (row, rb.sample, options)
            )
            print(
                f"| {row}{note} | {cold:.1f} against {their_cold:.1f} | {their_cold / cold:.1f} "
                f"| {refit:.2f} against {their_refit:.2f} | {their_refit / refit:.1f} "
                f"| {np.max(np.abs(mean - their_mean) / their_sd):.2f} "
                f"| {np.max(np.abs(sd / their_sd - 1)):.0%} |",
                flush=True,
            )
        row = "Linear, d = 21"
        print(
            f"\nNumPyro's first gradient ({row}): {pool.apply(_time_first_gradient, (row,)):.1f} s"
        )


def measure_functions():
    """Seconds for a first call, in one process, at two sizes."""
    table = {}
    for n in (200, 20_000):
        case = scenarios.make_linear_case(np.random.default_rng(0), n=n, share=0.05, shift=10)
        given = case.model, case.data

        def record(name, function, *args, n=n, **kwargs):
            result, table[name, n] = time_call(function, *args, **kwargs)
            return result

        report = record("compare", rb.compare, *given, **QUIET)
        record("outliers", rb.outliers, report.rho)
        record("predict", rb.predict, report.rho, *given)
        record("held_out", rb.held_out, {"rho": report.rho}, *given)
        point = record("estimate", rb.estimate, *given)
        record("potential", rb.potential, *given)
        record("statistic", lambda given=given, point=point: rb.statistic(*given)(point))
        record(
            "select (2 models)",
            rb.select,
            {"all": case.model, "two": lambda X, y: scenarios.linear_model(X[:, :2], y)},
            case.data,
            **QUIET,
        )
        record("Geometry.bayes_estimate", rb.Geometry(*given).bayes_estimate, report.rho)
        record("plots.bands", rb.plots.bands, report)
        record("plots.profile", rb.plots.profile, *given)
        record("sensitivity (9 fits)", rb.sensitivity, *given, **QUIET)
    for name in dict.fromkeys(name for name, _ in table):
        print(f"| `{name}` | {table[name, 200]:.2f} | {table[name, 20_000]:.2f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore", rb.RhoWarning)
    commands = measure_gradient, measure_large, measure_wide, measure_functions, measure_variational
    {f.__name__.removeprefix("measure_"): f for f in commands}[sys.argv[1]]()
