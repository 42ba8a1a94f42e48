"""The roles of a model's sites, and the checks that need no numbers."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from ..errors import ModelError
from .density import can_sample, get_mask, is_discrete, log_density, unwrap_distribution
from .numpyro_private import track_dependencies
from .tracing import LatentSite, TracedModel

MAX_STATES = 4096  # of a finite model: its Ψ costs states² × n
MAX_LABELS = 64  # joint values of one observation's discrete latents


class Latent(NamedTuple):
    """A site that is not observed. `level_count` is the size of a finite support, else 0.

    `is_scaled` says that `handlers.scale` gives it a weight.
    """

    name: str
    shape: tuple[int, ...]
    unconstrained_shape: tuple[int, ...]
    level_count: int
    is_discrete: bool
    is_positive: bool
    is_improper_uniform: bool
    is_masked: bool
    is_scaled: bool
    can_sample: bool


class Observed(NamedTuple):
    """An observed site. One observation is one element of `shape`."""

    name: str
    shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    is_discrete: bool
    is_factor: bool
    rho_flag: bool | None
    can_sample: bool
    is_iid: bool  # one distribution for all the observations
    is_mixture: bool
    is_reversed: bool  # its first axis is that of a reversed scan

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout(NamedTuple):
    """`parameters` make up the flat vector θ, and `sites` the flat vector of observations.

    `enumerated_latents` are discrete, one per observation, and are summed out of the `marginalized_sites`;
    the first of those stands for them all in `sites`. `ordinary_sites` keep their likelihood.
    Latents that nothing observed depends on are in none of these: they are drawn afterwards.
    `group_scales` are the positive latents on which others depend. `rho_ancestors` names the latent
    ancestors of `sites`.
    """

    parameters: tuple[Latent, ...]
    enumerated_latents: tuple[Latent, ...]
    sites: tuple[Observed, ...]
    marginalized_sites: tuple[str, ...]
    ordinary_sites: tuple[Observed, ...]
    unreported_sites: frozenset[str]
    is_hierarchical: bool
    group_scales: frozenset[str]
    rho_ancestors: frozenset[str]

    @property
    def dimension(self) -> int:
        return sum(math.prod(p.unconstrained_shape) for p in self.parameters)

    @property
    def observation_count(self) -> int:
        """The number of observations, masked ones included."""
        return sum(site.size for site in self.sites)

    def mask_elements(self, names: frozenset[str]) -> np.ndarray:
        """For each element of θ, whether it belongs to one of these sites."""
        sizes = [math.prod(p.unconstrained_shape) for p in self.parameters]
        return np.repeat([p.name in names for p in self.parameters], sizes)

    @property
    def sorted_order(self) -> np.ndarray:
        """The indices of θ with its sites in sorted order of name, which is NumPyro's order."""
        ranks = np.argsort(np.argsort([p.name for p in self.parameters]))
        sizes = [math.prod(p.unconstrained_shape) for p in self.parameters]
        return np.argsort(np.repeat(ranks, sizes), kind="stable")

    @property
    def improper(self) -> tuple[Latent, ...]:
        """The continuous parameters of which some entries may have no density of their own."""
        return tuple(
            p
            for p in self.parameters
            if (p.is_improper_uniform or p.is_masked) and not p.is_discrete
        )

    def name_elements(self, indices: np.ndarray) -> list[str]:
        """Names such as "b[1]" for these elements of θ."""
        names = [
            name_element(p.name, index)
            for p in self.parameters
            for index in np.ndindex(p.unconstrained_shape)
        ]
        return [names[index] for index in indices]

    @property
    def has_covariates(self) -> bool:
        return not all(site.is_iid for site in self.sites)

    @property
    def has_mixture(self) -> bool:
        return any(site.is_mixture for site in self.sites)

    @property
    def has_finite_state_space(self) -> bool:
        """Whether all parameters are discrete, so that the posterior can be enumerated."""
        return all(p.is_discrete for p in self.parameters)

    @property
    def slices(self) -> list[tuple[Observed, slice]]:
        result, start = [], 0
        for site in self.sites:
            result.append((site, slice(start, start + site.size)))
            start += site.size
        return result


def name_element(site: str, index: tuple) -> str:
    """A name such as "b[1]", or that of the `site` if it is a scalar."""
    return f"{site}[{', '.join(map(str, index))}]" if index else site


def make_placeholder(latent: LatentSite) -> jax.Array:
    """Some value in the support of a latent site."""
    zeros = jnp.zeros(latent.shape, int if is_discrete(latent.fn) else float)
    return jnp.asarray(latent.fn.support.feasible_like(zeros)).astype(zeros.dtype)


def describe_sites(traced: TracedModel, arrays: tuple) -> tuple[Latent | Observed, ...]:
    """The sample sites. `arrays` may be abstract."""
    described: list = []

    def visit(arrays: tuple) -> None:
        for site in traced.replay(arrays, make_placeholder).values():
            if site["type"] == "sample":
                described.append(
                    (_describe_observed if site["is_observed"] else _describe_latent)(site)
                )

    jax.eval_shape(visit, arrays)
    return tuple(described)


def _describe_latent(site: dict) -> Latent:
    name, fn, shape = site["name"], site["fn"], jnp.shape(site["value"])
    traits = (
        isinstance(unwrap_distribution(fn), dist.ImproperUniform),
        get_mask(fn) is not True,
        site["scale"] is not None,
        can_sample(fn),
    )
    if not is_discrete(fn):
        unconstrained_shape = biject_to(fn.support).inverse_shape(shape)
        positive = isinstance(unwrap_distribution(fn).support, dist.constraints.greater_than)
        return Latent(name, shape, tuple(unconstrained_shape), 0, False, positive, *traits)
    levels = (
        len(unwrap_distribution(fn).enumerate_support(False))
        if unwrap_distribution(fn).has_enumerate_support
        else 0
    )
    return Latent(name, shape, shape, levels, True, False, *traits)


def _describe_observed(site: dict) -> Observed:
    name, fn, flag = site["name"], site["fn"], site["rho"]
    factor = isinstance(unwrap_distribution(fn), dist.Unit)
    given = jnp.shape(site["value"])[: jnp.ndim(site["value"]) - fn.event_dim]
    try:
        shape = jnp.broadcast_shapes(given, fn.batch_shape)
    except (ValueError, TypeError):
        shape = None
    if shape is None or (not factor and 1 < math.prod(given) < math.prod(shape)):
        outcome = f"broadcast to {shape} and repeat each value" if shape else "do not match"
        raise ModelError(
            f"Site '{name}' has observations of shape {given} and a distribution of batch shape "
            f"{fn.batch_shape}, which {outcome}. Give both the same shape, with ravel() or squeeze()."
        )
    if factor and flag and math.prod(unwrap_distribution(fn).batch_shape) < math.prod(shape):
        raise ModelError(
            f"Factor '{name}' has shape {unwrap_distribution(fn).batch_shape}, which its plate "
            f"repeats to {shape}. "
            "Give it one log-density for each observation, without summing them."
        )
    identical = math.prod(unwrap_distribution(fn).batch_shape) <= math.prod(fn.event_shape)
    discrete = not factor and is_discrete(fn)
    mixture = isinstance(unwrap_distribution(fn), dist.MixtureSameFamily | dist.MixtureGeneral)
    traits = discrete, factor, flag, can_sample(fn), identical, mixture
    return Observed(name, shape, fn.event_shape, *traits, site["is_reversed"])


def find_parents(
    traced: TracedModel, arrays: tuple, latents: list[Latent]
) -> tuple[dict, set[str]]:
    """By site, the latents behind its log-density or value; and the sites that read a data array."""

    def compute_terms(values: dict, arrays: tuple) -> dict:
        trace = traced.replay(arrays, lambda latent: latent.select(values[latent.name]))
        samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
        results = {k: site["value"] for k, site in trace.items() if site["type"] == "deterministic"}
        return results | {k: log_density(site["fn"], site["value"]) for k, site in samples.items()}

    values = {
        p.name: jax.ShapeDtypeStruct(p.shape, jnp.result_type(int if p.is_discrete else float))
        for p in latents
    }
    closed, shapes = jax.make_jaxpr(compute_terms, return_shape=True)(values, arrays)
    sources: list[frozenset] = [frozenset([name]) for name in sorted(values)]
    # None marks the data. The first array holds the model's scalar constants.
    sources += [frozenset([None] * (i > 0 and array.size > 1)) for i, array in enumerate(arrays)]
    found = jax.tree.unflatten(
        jax.tree.structure(shapes), track_dependencies(closed.jaxpr, sources)
    )
    whole = {name: frozenset().union(*jax.tree.leaves(v)) for name, v in found.items()}
    parents = {name: sources - {name, None} for name, sources in whole.items()}
    return parents, {name for name, sources in whole.items() if None in sources}


def _find_ancestors(sites: list, parents: dict[str, frozenset[str]]) -> set[str]:
    found: set[str] = set()
    queue = [site.name for site in sites]
    while queue:
        new = parents[queue.pop()] - found
        found |= new
        queue += new
    return found


def build_layout(traced: TracedModel, arrays: tuple, robust: bool) -> Layout:
    """Give each site its role. With `robust` false, skip the checks that only Ψ needs."""
    described = describe_sites(traced, arrays)
    latents = [s for s in described if isinstance(s, Latent)]
    observed = [s for s in described if isinstance(s, Observed)]
    parents, reads_data = find_parents(traced, arrays, latents)
    if any(s.rho_flag for s in observed):
        sites = [s for s in observed if s.rho_flag]
    else:
        sites = [s for s in observed if not s.is_factor and s.rho_flag is None]
        # A factor of the data with a term for each row of a site is part of the rows' likelihood.
        row_shapes = {s.shape for s in sites if s.size > 1}
        sites += [
            s
            for s in observed
            if s.is_factor
            and s.rho_flag is None
            and not s.is_iid
            and s.shape in row_shapes
            and s.name in reads_data
        ]
    if not robust and not sites:
        sites = observed
    if not sites:
        raise ModelError(
            f"No observed site takes part (the model's sites: {[s.name for s in described]}). Pass "
            "the observations in `data`, so that they reach `obs=`. A pointwise factor takes part "
            "once it is flagged: wrap it in `with rhobayes_numpyro.robust():`."
        )
    if not any(parents[s.name] for s in sites):
        raise ModelError(
            f"Site '{sites[0].name}' depends on no latent site, so there is nothing to infer. "
            "Give its parameters priors with numpyro.sample."
        )
    sites = [s for s in sites if parents[s.name]]
    needed = _find_ancestors(observed, parents)
    for p in latents:
        if p.is_improper_uniform and p.name not in needed:
            raise make_improper_error(p.name)
    # A latent that nothing observed depends on is drawn afterwards, if its density allows that.
    undrawable = [
        p
        for p in latents
        if not (p.can_sample and (p.is_discrete or p.is_masked or not p.is_scaled))
    ]
    needed |= {p.name for p in undrawable} | _find_ancestors(undrawable, parents)
    if robust:
        _check_pointwise_terms(sites)
    used = [p for p in latents if p.name in needed]
    labels = [] if _is_finite(used) else [p for p in used if p.is_discrete]
    names = {p.name for p in labels}
    labelled = [s for s in observed if parents[s.name] & names]
    parameters = [p for p in used if p not in labels]
    _check_labels(labels, labelled, [p for p in parameters if parents[p.name] & names])
    ordinary = [s for s in observed if s not in sites and s not in labelled]
    sites = [s for s in sites if s not in labelled]
    sites += [s._replace(can_sample=False, is_mixture=True) for s in labelled[:1]]
    hyperparameters = frozenset().union(*(parents[p.name] for p in parameters))
    return Layout(
        tuple(parameters),
        tuple(labels),
        tuple(sites),
        tuple(s.name for s in labelled),
        tuple(ordinary),
        frozenset(names | {name for name, found in parents.items() if found & names}),
        bool(hyperparameters),
        hyperparameters & {p.name for p in parameters if p.is_positive},
        frozenset(_find_ancestors(sites + labelled, parents)),
    )


def _is_finite(latents: list[Latent]) -> bool:
    if not all(p.level_count for p in latents):
        return False
    return sum(math.prod(p.shape) * math.log2(p.level_count) for p in latents) <= math.log2(
        MAX_STATES
    )


def _check_pointwise_terms(sites: list[Observed]) -> None:
    joint = [s for s in sites if s.size == 1 and (s.is_factor or math.prod(s.event_shape) > 1)]
    if 0 < len(joint) < 3:
        raise ModelError(
            f"Site '{joint[0].name}' is a single term (event shape {joint[0].event_shape}), so no "
            "observation in it can be an outlier. Write it with one term for each observation: a "
            "plate in place of .to_event(), a factor without its sum, or latent values with "
            "independent noise. To keep its ordinary likelihood beside other sites, give it "
            "infer={'rho': False}."
        )


def _check_labels(labels: list[Latent], labelled: list[Observed], children: list[Latent]) -> None:
    for label in labels:
        if not label.level_count or children or any(s.shape != label.shape for s in labelled):
            raise make_enumeration_error(label.name)
    if math.prod(p.level_count for p in labels) > MAX_LABELS:
        raise ModelError(
            f"Sites {[p.name for p in labels]} have more than {MAX_LABELS} joint values for each "
            "observation. Sum them out with dist.MixtureSameFamily."
        )


def make_improper_error(name: str) -> ModelError:
    return ModelError(
        f"Site '{name}' has an improper prior. Ψ is bounded, so the posterior would be improper "
        "too. Give it a proper prior, such as a wide Normal."
    )


def make_enumeration_error(name: str) -> ModelError:
    return ModelError(
        f"Discrete site '{name}' cannot be summed out one observation at a time. A discrete latent "
        "needs a finite support and one element for each observation, unless every parameter is "
        f"discrete, with at most {MAX_STATES} joint values. Replace it with a continuous parameter "
        "(a change point may be Uniform), or make each group one event of a mixture."
    )
