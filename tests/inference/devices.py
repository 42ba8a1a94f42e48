"""Run by test_devices.py in processes of their own, since JAX fixes its devices at start-up."""

import json
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpyro.infer import MCMC

import rhobayes_numpyro as rb
from tests.support.scenarios import make_linear_case


def make_case():
    return make_linear_case(np.random.default_rng(0), n=400, share=0.1, shift=9)


if __name__ == "__main__":
    mode, *address = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    if address:
        jax.distributed.initialize(address[0], 2, int(address[1]))
    model, data, *_ = make_case()
    if mode == "parallel":
        mcmc = MCMC(
            rb.RhoNUTS(model),
            num_warmup=200,
            num_samples=1000,
            num_chains=2,
            chain_method="parallel",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), **data)
        sigma, found = mcmc.get_samples()["sigma"], None
    else:
        rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
        data = {
            k: jax.make_array_from_callback(v.shape, rows, v.astype("f4").__getitem__)
            for k, v in data.items()
        }
        fit = rb.sample(model, data, num_chains=2, num_samples=500, progress_bar=False)
        sigma, found = fit.posterior.sigma.values, int((rb.outliers(fit).probability > 0.5).sum())
    print(json.dumps([float(sigma.mean()), float(sigma.std()), found]))
