"""Whole fits with a part of ours replaced by BlackJAX's, and our summary beside ArviZ's.

python -m benchmarks.libraries [--repeats 3]

Each timing is a new process without a compilation cache, in which BlackJAX is already imported.
"""

import argparse
import functools
import importlib
import multiprocessing
import time
import warnings

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.infer.hmc_util import IntegratorState

import rhobayes_numpyro as rb
from rhobayes_numpyro.inference import chain_sampling
from rhobayes_numpyro.mcmc import transitions
from rhobayes_numpyro.mcmc.integrator import make_split_integrator
from rhobayes_numpyro.numerics.arrays import as_default_float
from rhobayes_numpyro.numerics.compilation import jit_program
from rhobayes_numpyro.numerics.gaussian import GaussianApproximation
from rhobayes_numpyro.report.table import summarize_fit
from tests.support import scenarios

CASES = {
    "linear": functools.partial(scenarios.make_linear_case, share=0.05, shift=8),
    "small": functools.partial(scenarios.make_linear_case, n=30),
    "hierarchical": functools.partial(scenarios.make_intercepts_case, share=0.05, shift=8),
}


def replace_nuts(blackjax):
    def make_integrator(log_density, _):
        def integrate(state, size):
            z, momentum, value, gradient = state
            end = make_split_integrator(log_density)(
                size, None, IntegratorState(z, momentum, -value, -gradient)
            )
            return type(state)(end.z, end.r, -end.potential_energy, -end.z_grad)

        return integrate

    def nuts_step(depth, log_density, state, key, size):
        size = jnp.minimum(size, 1.25) * (0.8 + 0.4 * jax.random.key_data(key)[0] / 2.0**32)
        start = blackjax.mcmc.hmc.HMCState(*state[:3])
        kernel = blackjax.nuts.build_kernel(make_integrator)
        end, info = kernel(key, start, log_density, size, jnp.ones_like(state.z), depth)
        stats = info.acceptance_rate, info.is_divergent, info.energy, info.num_integration_steps
        return type(state)(*end, state.dual_averaging_state), transitions.TransitionStats(
            *stats, size
        )

    transitions.nuts_step = nuts_step


def replace_adaptation(blackjax):
    @functools.partial(jit_program, static=("count",), optimization_level=1)
    def adapt(target, approximation, z, count):
        adaptation = blackjax.window_adaptation(
            blackjax.nuts, lambda z: target.log_density(approximation.to_theta(z))
        )
        (state, parameters), _ = adaptation.run(jax.random.key(0), z, count)
        return state.position, parameters["inverse_mass_matrix"]

    def run_windowed_adaptation(chains, target, count, rng, progress):
        approximation = chains.approximation
        results = [
            adapt(target, approximation.to_default_float(), z, count=count)
            for z in as_default_float(approximation.to_z(chains.theta))
        ]
        z, variances = np.swapaxes(results, 0, 1)
        scaled = approximation._replace(factor=approximation.factor * variances.mean(0) ** 0.5)
        return chains._replace(theta=approximation.to_theta(z), approximation=scaled)

    chain_sampling.run_windowed_adaptation = run_windowed_adaptation


def replace_metric(blackjax):
    estimators = importlib.import_module("blackjax.adaptation.metric_estimators")
    estimate_metric = jax.jit(estimators.fisher_score_low_rank, static_argnums=2)
    fit_own = GaussianApproximation.fit_draws

    def fit_draws(self, z, gradients=None):
        if gradients is None:
            return fit_own(self, z)
        scale, axes, variances = jax.device_get(estimate_metric(z, gradients, min(z.shape)))
        root = np.eye(len(scale)) + axes * (variances**0.5 - 1) @ axes.T
        return GaussianApproximation(self.to_theta(z.mean(0)), self.factor * scale @ root)

    GaussianApproximation.fit_draws = fit_draws


def replace_variational_step(blackjax):
    def optimize_block(target, approximation, noise, rate, guide):
        d, module = noise.shape[1], blackjax.vi.fullrank_vi
        clipped = optax.chain(optax.clip_by_global_norm(3.0 * d), optax.sgd(rate))
        optimizer = optax.chain(optax.zero_nans(), optax.apply_if_finite(clipped, len(noise)))

        def advance(state, key):
            state, _ = module.step(
                key, state, lambda z: target.log_density(approximation.to_theta(z)), optimizer, 1
            )
            return state, state[:2]

        keys = jax.random.split(jax.random.key(noise[0, 0].view("i4")), len(noise))
        path = jax.lax.scan(advance, module.init(jnp.zeros(d), optimizer), keys)[1]
        mean, free = (values[len(noise) // 3 :].mean(0) for values in path)
        return mean, jnp.diag(jnp.exp(free[:d])).at[jnp.tril_indices(d, -1)].set(free[d:])

    module = importlib.import_module("rhobayes_numpyro.inference.variational")
    module._run_block = jit_program(optimize_block, static=("guide",), optimization_level=1)


ROWS = [
    ("NUTS, with our integrator", replace_nuts, rb.sample, "linear"),
    ("NUTS, with our integrator", replace_nuts, rb.sample, "hierarchical"),
    ("Window adaptation", replace_adaptation, rb.sample, "hierarchical"),
    ("Fisher metric", replace_metric, rb.sample, "hierarchical"),
    ("Variational step", replace_variational_step, rb.variational, "small"),
]


def time_fits(replace, function, case_name):
    """The seconds of importing BlackJAX, of a first fit and of the median refit."""
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_compilation_cache", False)
    start = time.perf_counter()
    blackjax = importlib.import_module("blackjax")
    seconds = [time.perf_counter() - start]
    if replace:
        replace(blackjax)
    for seed in range(6):
        case, start = CASES[case_name](np.random.default_rng([7, seed])), time.perf_counter()
        function(case.model, case.data, progress_bar=False)
        seconds.append(time.perf_counter() - start)
    return *seconds[:2], np.median(seconds[2:])


def time_summaries():
    case = scenarios.make_intercepts_case(np.random.default_rng(0), n=2000, groups=200)
    fit, seconds = rb.sample(case.model, case.data, progress_bar=False), []
    for summarize in (summarize_fit, arviz_stats.summary):
        start = time.perf_counter()
        summarize(fit)
        seconds.append(time.perf_counter() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = range(parser.parse_args().repeats)
    print("| BlackJAX's | Model | Cold, ours | Ratio | Refit, ours | Ratio |\n" + "|---" * 6 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, replace, *job in ROWS:
            runs = [
                [pool.apply(time_fits, (one, *job)) for one in (None, replace)] for _ in repeats
            ]
            (import_seconds, cold, refit), (_, their_cold, their_refit) = np.median(runs, 0)
            print(
                f"| {name} | {job[1]} | {cold:.1f} s | {their_cold / cold:.2f} "
                f"| {refit:.2f} s | {their_refit / refit:.2f} |",
                flush=True,
            )
    print(f"Importing BlackJAX: {import_seconds:.2f} s")
    print("A summary of 204 parameters: ours {:.2f} s, ArviZ's {:.2f} s".format(*time_summaries()))


if __name__ == "__main__":
    main()
