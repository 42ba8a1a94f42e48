"""Windowed adaptation of the step size and of the coordinates that all chains share.

BlackJAX's window adaptation compiles a second sampler, which makes a first fit 1.4 times as long.
"""

import numpy as np

from ..numerics.progress import Progress
from ..target import Target
from .chains import ChainState, Draws, run_chains
from .transitions import Algorithm

_WINDOW_SHARES = (0.06, 0.1, 0.2, 0.44)  # of the warm-up; the last fifth adapts only the step size


def run_adaptation_window(
    chains: ChainState, target: Target, count: int, rng: np.random.Generator, progress: Progress
) -> tuple[ChainState, Draws]:
    """Adapt the step size over `count` draws, then the approximation to the later ones."""
    chains, draws = run_chains(chains, target, count, rng, progress, is_adapting=True)
    z, gradient = (v[:, count // 4 :].reshape(-1, v.shape[-1]) for v in (draws.z, draws.gradient))
    if len(z) < 8:
        return chains, draws
    is_slice = chains.sampler.algorithm is Algorithm.SLICE
    return chains._replace(
        approximation=chains.approximation.fit_draws(z, None if is_slice else gradient),
        step_size=min(chains.step_size, 10.0 if is_slice else 1.0),
    ), draws


def adapt_step_size(
    chains: ChainState, target: Target, count: int, rng: np.random.Generator, progress: Progress
) -> ChainState:
    return (
        run_chains(chains, target, count, rng, progress, is_adapting=True)[0] if count else chains
    )


def run_windowed_adaptation(
    chains: ChainState, target: Target, count: int, rng: np.random.Generator, progress: Progress
) -> ChainState:
    """A warm-up of `count` draws, in windows that double in length."""
    for share in _WINDOW_SHARES:
        if length := int(share * count):
            chains = run_adaptation_window(chains, target, length, rng, progress)[0]
    return adapt_step_size(chains, target, count and max(count // 5, 1), rng, progress)
