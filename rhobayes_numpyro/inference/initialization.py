"""Starting points from a NumPyro `init_strategy`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ModelError
from ..model.layout import make_placeholder
from ..model.program import Model, fold_in_site
from ..model.reader import ModelData
from ..model.tracing import LatentSite

POINT_COUNT = 8


def _apply_strategy(model: Model, strategy: Callable, key: jax.Array) -> jax.Array:
    names = {p.name for p in model.layout.parameters}

    def choose(latent: LatentSite) -> Any:
        if latent.name not in names:
            return make_placeholder(latent)
        kwargs = {"rng_key": fold_in_site(key, latent), "sample_shape": latent.sample_shape}
        site = {"type": "sample", "name": latent.name, "fn": latent.fn, "kwargs": kwargs}
        value = strategy(site | {"value": None, "is_observed": False, "args": (), "infer": {}})
        value = latent.select(value) if jnp.ndim(value) > len(latent.shape) else value
        if value is None or jnp.shape(value) not in ((), latent.shape):
            raise ModelError(
                f"init_strategy gives site '{latent.name}' the value {value!r}, but its shape is "
                f"{latent.shape}. Give a value of that shape."
            )
        return value

    return model.unconstrain(model.run(choose))


def add_initial_points(
    model_data: ModelData, strategy: Callable | None
) -> tuple[ModelData, np.ndarray | None]:
    """Values of θ from `strategy`, and `model_data` with up to two of them first in `prior_draws`."""
    if strategy is None or model_data.layout.has_finite_state_space:
        return model_data, None
    # A key of its own, since the points join the search and every seed must have one target.
    keys = jax.random.split(jax.random.key(0), POINT_COUNT)
    model = model_data.model
    points = np.asarray(jax.vmap(lambda key: _apply_strategy(model, strategy, key))(keys), float)
    for name, invalid in model.split(~np.isfinite(points).all(0)).items():
        if invalid.any():
            raise ModelError(
                f"init_strategy gives site '{name}' a value that is not inside the support of its "
                "prior. Give one that is, or remove init_strategy."
            )
    distinct = np.unique(points, axis=0)[:2]
    return dataclasses.replace(
        model_data,
        prior_draws=np.concatenate([distinct, model_data.prior_draws]),
        # An infinite density gives them no weight where the draws integrate over the prior.
        prior_log_density=np.r_[np.full(len(distinct), np.inf), model_data.prior_log_density],
    ), points
