"""Fits with the settings of the tests, and what they read from them."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

import rhobayes_numpyro as rb
from rhobayes_numpyro.contamination.pilot import fit_pilots
from rhobayes_numpyro.model.program import Model
from rhobayes_numpyro.model.reader import read_structure
from rhobayes_numpyro.numerics.compilation import limit_blas_threads

SEED = int(os.environ.get("TEST_SEED", 0))  # of the samplers; the tests must pass under any
NO_BACKGROUND = rb.Rho(background=None)


def fit_model(model, data, **options):
    return rb.sample(model, data, **{"progress_bar": False, "seed": SEED} | options)


@limit_blas_threads
def fit_pilot(model_data):
    """The most probable solution of the contamination model."""
    return fit_pilots(model_data)[0]


def get_flagged_rows(result):
    table = rb.outliers(result)
    return set(table["index"][table.probability > 0.5])


@contextlib.contextmanager
def record_compilations():
    """A list that gains the name of each program that XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def get_mean(result, site):
    return result.posterior[site].mean(("chain", "draw")).values


def compute_pointwise(model, data, values, robust=True):
    """The log-densities of the observations as a fit computes them."""
    return np.asarray(
        jax.jit(Model.compute_pointwise_at)(read_structure(model, data, robust).model, values)
    )


def run_numpyro_nuts(model, data):
    arrays = {k: jnp.asarray(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}
    kernel = NUTS(model, target_accept_prob=0.95)
    mcmc = MCMC(kernel, num_warmup=700, num_samples=8000, progress_bar=False)
    mcmc.run(jax.random.key(SEED), **arrays)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def get_draws(fit):
    return {name: array.values for name, array in fit.posterior.items()}
