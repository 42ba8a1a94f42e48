"""The main entry point."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..errors import emit_warnings
from ..mcmc.chains import compile_sampler_async
from ..model.data import Data
from ..model.program import Model
from ..model.reader import compile_validation_async, read_structure, validate_data
from ..numerics.progress import make_progress_bar
from ..results.container import Fit
from ..results.export import Exporter
from ..settings import NutsOptions, Rho, SamplingOptions, as_rho
from ..validation import check_draw_memory
from .assembly import assemble_fit
from .initialization import add_initial_points
from .prepare import prepare_targets
from .solution_sampling import choose_gradient_sampler, sample_solutions


def _start_compilation(
    model: Model, rho: Rho | None, options: SamplingOptions
) -> Callable[[], object]:
    """Start to compile the sampler, if the defaults fix its shapes. The result waits for that."""
    if options.sampler != "auto" or (rho is not None and rho.competitor != "auto"):
        return lambda: None
    sampler = choose_gradient_sampler(
        options, model.layout.observation_count, model.layout.dimension
    )
    return compile_sampler_async(model, options.num_chains, sampler)


def sample(
    model: Callable,
    data: Data = None,
    *,
    rho: bool | Rho = True,
    sampler: str = "auto",
    num_warmup: int | None = None,
    num_samples: int = 1000,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
    coords: Mapping[str, Sequence] | None = None,
    dims: Mapping[str, Sequence] | None = None,
    target_accept_prob: float | None = None,
    max_tree_depth: int | tuple[int, int] = 10,
    init_strategy: Callable | None = None,
) -> Fit:
    """Draw from the ρ-posterior of a NumPyro model.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, False for the ordinary posterior, or a `Rho`.
    sampler
        "auto", "nuts" or "slice". "auto" takes NUTS, or one-step HMC on large data; the slice sampler
        without gradients; and enumeration if all parameters are discrete.
    num_warmup
        Draws of each chain that are discarded. By default 30 to 500, by how close to Normal the
        posterior is.
    num_samples, num_chains
        The draws of each chain, and the number of chains.
    seed
        The seed of the random number generator.
    progress_bar
        Whether to show a progress bar after one second.
    coords, dims
        Labels by axis, and axis names by site, as in ArviZ.
    target_accept_prob
        As in NumPyro's NUTS. By default it starts at 0.85, and is raised if transitions diverge.
    max_tree_depth
        As in NumPyro's NUTS.
    init_strategy
        As in NumPyro's NUTS. A chain starts at one of its points unless Ψ is flat there. If the model
        has gradients, they join the pilot's starts too.

    Returns
    -------
    xarray.DataTree
        The fit, for ArviZ. Its group "rho" holds the outlier probabilities.

    Raises
    ------
    ModelError
        If the model, the data or a setting cannot be fitted. The message gives the remedy.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
    >>> round(float(fit.posterior.mu.mean()))
    28
    """
    rho_settings = as_rho(rho)
    nuts_options = NutsOptions(target_accept_prob, max_tree_depth, init_strategy)
    options = SamplingOptions(sampler, num_warmup, num_samples, num_chains, seed, nuts_options)
    structure = read_structure(model, data, rho_settings is not None)
    check_draw_memory(num_chains, num_warmup or 0, structure.model.layout.dimension, "num_warmup")
    wait_for_validator = compile_validation_async(structure.model)  # while the sampler is traced
    wait_for_compiler = _start_compilation(structure.model, rho_settings, options)
    wait_for_validator()
    model_data = validate_data(structure, rho_settings is not None)
    model_data, initial_points = add_initial_points(model_data, init_strategy)
    exporter, rng = (
        Exporter(model_data, (num_chains, num_samples), coords, dims),
        np.random.default_rng(seed),
    )
    with make_progress_bar("rho-posterior" if rho_settings else "posterior", progress_bar) as bar:
        prepared_targets = prepare_targets(model_data, rho_settings, bar.update)
        exporter.compile()
        wait_for_compiler()
        solutions = sample_solutions(prepared_targets, options, rng, bar, initial_points)
    fit, warning_messages = assemble_fit(solutions, exporter, rng)
    emit_warnings(warning_messages)
    return fit
