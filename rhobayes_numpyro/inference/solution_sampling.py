"""The draws of each solution's target, for `sample` and `select`."""

import numpy as np
from scipy import special
from tqdm import tqdm

from ..mcmc.chains import ChainState, Draws, init_chains, should_try_one_step_hmc
from ..mcmc.transitions import Algorithm, Sampler
from ..numerics.compilation import limit_blas_threads
from ..settings import NutsOptions, SamplingOptions
from ..supremum.prepared import PreparedTarget
from ..supremum.refinement import close_gap, make_search_rng
from .assembly import SolutionDraws, allocate_draws
from .chain_sampling import choose_sampler, draw_initial_points, draw_samples, run_warmup
from .finite import enumerate_states
from .modes import find_modes


def choose_gradient_sampler(options: SamplingOptions, n: int, d: int) -> Sampler:
    """One-step HMC has no step size to tune, so it serves only if no acceptance rate is asked for."""
    may_use_hmc = options.sampler == "auto" and options.nuts.target_accept_prob is None
    algorithm = Algorithm.HMC if may_use_hmc and should_try_one_step_hmc(n, d) else Algorithm.NUTS
    return Sampler(algorithm, options.nuts.max_tree_depth)


def _summarize_chains(chains: ChainState, draws: Draws, options: NutsOptions) -> tuple[dict, dict]:
    """The sample statistics and the attrs."""
    stats = {
        "lp": draws.log_density,
        "n_steps": draws.stats.n_steps.astype(int),
        "diverging": draws.stats.diverging > 0,
    }
    attrs = {
        "sampler": chains.sampler.algorithm.value,
        "num_warmup": chains.transition_count - draws.theta.shape[1] * draws.thin,
        "thinning": draws.thin,
        "num_divergences": int(draws.stats.diverging.sum()),
    }
    if chains.sampler.algorithm is not Algorithm.SLICE:
        stats = draws.stats._asdict() | stats | {"tree_depth": draws.tree_depth}
    if chains.sampler.algorithm is Algorithm.NUTS:
        stats["reached_max_tree_depth"] = draws.tree_depth >= options.max_sampling_depth
        attrs["target_accept_prob"] = float(chains.target_accept)
    return stats, attrs


def _sample_continuous(
    prepared: PreparedTarget,
    count: int,
    options: SamplingOptions,
    initial_points: np.ndarray | None,
    rng: np.random.Generator,
    bar: tqdm,
) -> SolutionDraws:
    search_rng, model_data = make_search_rng(), prepared.model_data
    sampler = choose_sampler(prepared, options.sampler, options.nuts.max_tree_depth)
    prepared, modes = find_modes(prepared, sampler, search_rng, bar.update)
    if sampler.algorithm is Algorithm.NUTS:
        sampler = choose_gradient_sampler(options, model_data.n, model_data.d)
    points = draw_initial_points(prepared, rng, options.num_chains, initial_points)
    chains = init_chains(sampler, prepared.approximation, points, options.nuts.target_accept)
    chains = run_warmup(prepared, chains, options.num_warmup, rng, bar.update)
    bar.total = bar.n + options.num_chains * count
    prepared, chains, draws = draw_samples(prepared, chains, count, rng, search_rng, bar.update)
    stats, attrs = _summarize_chains(chains, draws, options.nuts)
    return SolutionDraws(prepared, draws.theta, stats, attrs | {"seed": options.seed}, modes)


def _sample_finite(
    prepared: PreparedTarget, shape: tuple[int, int], rng: np.random.Generator
) -> SolutionDraws:
    """Independent draws. In `select`, another model's competitor may still leave a gap."""

    def draw(prepared: PreparedTarget, _: tuple) -> tuple[np.ndarray, tuple]:
        thetas, log_density = enumerate_states(prepared)[::2]
        indices = rng.choice(len(thetas), shape, p=special.softmax(log_density))
        return thetas[indices.ravel()], (thetas[indices], log_density[indices])

    state: tuple = ()
    prepared, (thetas, log_density) = close_gap(prepared, draw, state, 4, make_search_rng())
    return SolutionDraws(prepared, thetas, {"lp": log_density}, {"sampler": "enumeration"}, [])


@limit_blas_threads
def sample_solutions(
    prepared_targets: list[PreparedTarget],
    options: SamplingOptions,
    rng: np.random.Generator,
    bar: tqdm,
    initial_points: np.ndarray | None = None,
) -> list[SolutionDraws]:
    """Each solution gets its probability's share of the draws of each chain."""
    if prepared_targets[0].model_data.layout.has_finite_state_space:
        return [_sample_finite(prepared_targets[0], (options.num_chains, options.num_samples), rng)]
    return [
        _sample_continuous(prepared, count, options, initial_points, rng, bar)
        for prepared, count in allocate_draws(prepared_targets, options.num_samples)
    ]
