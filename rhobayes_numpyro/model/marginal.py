"""A model whose log-likelihood has its discrete latents summed out, for ArviZ."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from .data import Arguments
from .program import Model
from .reader import read_structure


class _SumOutLabels(Messenger):
    """Gives the first labelled site the marginal `log_prob` of them all, and the others 0."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model, self._values = model, dict[str, Any]()

    def _compute_marginal(
        self, name: str, value: Any, intermediates: list | None = None
    ) -> jax.Array:
        layout = self._model.layout
        site, part = next(
            pair for pair in layout.slices if pair[0].name in layout.marginalized_sites
        )
        values = {p.name: self._values[p.name] for p in layout.parameters}
        marginal = self._model.compute_pointwise_at(values)[part].reshape(site.shape)
        return marginal if name == site.name else jnp.zeros_like(marginal)

    def postprocess_message(self, msg: dict) -> None:
        if msg["type"] == "sample":
            self._values[msg["name"]] = msg["value"]

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "sample" and msg["name"] in self._model.layout.marginalized_sites:
            msg["fn"] = copy.copy(msg["fn"])
            msg["fn"].log_prob = functools.partial(self._compute_marginal, msg["name"])


def sum_out_labels(model: Callable, robust: bool) -> Callable:
    """`model`, which runs without values for its labels and draws as it did."""

    def run_marginal(*args: Any, **kwargs: Any) -> Any:
        with jax.core.eval_context():
            pure = read_structure(model, Arguments(args, kwargs), robust).model
        key = numpyro.prng_key()
        with _SumOutLabels(pure), handlers.seed(rng_seed=0 if key is None else key):
            return model(*args, **kwargs)

    return run_marginal
