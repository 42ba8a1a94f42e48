"""What users set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType
from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from .errors import ModelError
from .validation import check_choice, check_count, check_positive, require_memory

MAX_CHAINS = 1000
MAX_WARMUP = 1_000_000
DEFAULT_TARGET_ACCEPT = 0.85
MAX_TREE_DEPTH = 30  # a tree counts its steps in 32 bits


class Background(StrEnum):
    """The kinds of `Rho.background`. The values are stored in fits."""

    AUTO = "auto"
    NONE = "none"
    FIXED = "fixed"


def _as_numbers(what: str, values: object) -> np.ndarray:
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{what} must be numbers; got {values!r}.") from error
    if not np.isfinite(array).all():
        raise ModelError(f"{what} must be finite; remove {array[~np.isfinite(array)].flat[0]}.")
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """A hard maximum over exactly these competitors.

    Parameters
    ----------
    values
        By latent site, its constrained values, with candidates on the leading axis.

    Raises
    ------
    ModelError
        If the sites have different numbers of candidates, or a value is not finite.

    Examples
    --------
    >>> Grid.product(mu=[0, 1, 2], sigma=[1, 2])
    Grid(6 candidates of mu, sigma)
    """

    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping) or not self.values:
            raise ModelError(f"Grid needs a dict from site name to values; got {self.values!r}.")
        arrays = {k: _as_numbers(f"Grid values of site '{k}'", v) for k, v in self.values.items()}
        lengths = {k: len(v) if v.ndim else 0 for k, v in arrays.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise ModelError(
                "Every site of a Grid needs the same, non-zero number of candidates on its leading "
                f"axis; got {lengths}. Use Grid.product for all combinations."
            )
        object.__setattr__(self, "values", MappingProxyType(arrays))

    @classmethod
    def product(cls, values: Mapping[str, Any] | None = None, /, **named: Any) -> "Grid":
        """All combinations of each site's values, given as a dict or as keywords."""
        axes = {k: cls({k: v}).values[k] for k, v in {**(values or {}), **named}.items()}
        lengths = [len(v) for v in axes.values()]
        width = sum(v[0].size + 1 for v in axes.values())
        require_memory(8.0 * math.prod(lengths) * width, "This Grid", "Use fewer values.")
        indices = np.indices(lengths)
        return cls({k: v[i.ravel()] for (k, v), i in zip(axes.items(), indices, strict=True)})

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def __reduce__(self) -> tuple:
        return Grid, (dict(self.values),)

    def __repr__(self) -> str:
        return f"Grid({len(self)} candidates of {', '.join(self.values)})"


@dataclass(frozen=True)
class SoftMax:
    """The differentiable competitor T log Σ_k exp(Ψ(X, t, t'_k) / T).

    Parameters
    ----------
    candidates
        By default they are found automatically.
    temperature
        T. The default keeps βΨ within 0.05 of the hard maximum over the same candidates.

    Raises
    ------
    ModelError
        If `temperature` is not positive.

    Examples
    --------
    >>> Rho(competitor=SoftMax(Grid({"mu": [0, 1]}))).grid
    Grid(2 candidates of mu)
    """

    candidates: Grid | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.candidates, Grid | None):
            raise ModelError(f"SoftMax candidates must be a Grid or None; got {self.candidates!r}.")
        if self.temperature is not None:
            check_positive("SoftMax temperature", self.temperature)


@dataclass(frozen=True)
class Rho:
    """Settings of the posterior prior(t) exp(−β Ψ(X, t)) of Baraud and Birgé (2020), equation 6.

    Parameters
    ----------
    beta
        The inverse temperature; 4 is the analogue of Bayes.
    background
        "auto" fits a floor to the data. None gives exactly the paper's posterior. A fixed
        background is a floor density δ (a number, or an array shaped like the site), or a NumPyro
        distribution g, which gives δ = g(y) share / (1 − share), or a dict of those by site name.
    competitor
        "auto" (the supremum, checked), a `Grid` or a `SoftMax`.
    share
        The weight of a background that is given as a distribution.

    Raises
    ------
    ModelError
        If a value is out of range.

    Examples
    --------
    >>> Rho(background=None).beta
    4.0
    """

    beta: float = 4.0
    background: Any = "auto"
    competitor: str | Grid | SoftMax = "auto"
    share: float = 0.05

    def __post_init__(self) -> None:
        check_positive("beta", self.beta)
        check_positive("share", self.share)
        if self.share >= 1:
            raise ModelError(f"share must be below 1; got {self.share!r}.")
        if not isinstance(self.competitor, Grid | SoftMax):
            check_choice("competitor, unless a Grid or a SoftMax,", self.competitor, "auto")
        if isinstance(self.background, str | bool):
            check_choice("background, unless None or a fixed density,", self.background, "auto")
        elif self.background is not None:
            by_site = isinstance(self.background, Mapping)
            for part in self.background.values() if by_site else [self.background]:
                if not isinstance(part, Distribution) and _as_numbers("background", part).min() < 0:
                    raise ModelError(f"A background density cannot be negative; got {part!r}.")

    @property
    def grid(self) -> Grid | None:
        """The user's candidates, of a hard maximum or of a soft one."""
        competitor = self.competitor
        return (
            competitor if isinstance(competitor, Grid) else getattr(competitor, "candidates", None)
        )

    @property
    def background_kind(self) -> Background:
        if self.background is None:
            return Background.NONE
        return Background.AUTO if isinstance(self.background, str) else Background.FIXED


@dataclass(frozen=True)
class NutsOptions:
    """The arguments that `sample` and `RhoNUTS` share with NumPyro's NUTS.

    `max_tree_depth` may be a pair, for the warm-up and for the draws.
    """

    target_accept_prob: float | None = None
    max_tree_depth: int | tuple[int, int] = 10
    init_strategy: Callable | None = None

    def __post_init__(self) -> None:
        check_positive("target_accept_prob", self.target_accept)
        if self.target_accept >= 1:
            raise ModelError(f"target_accept_prob must be below 1; got {self.target_accept}.")
        depths = self.max_tree_depth
        for depth in depths if isinstance(depths, tuple) and len(depths) == 2 else [depths]:
            check_count("max_tree_depth", depth, maximum=MAX_TREE_DEPTH)
        if not (self.init_strategy is None or callable(self.init_strategy)):
            raise ModelError(
                "init_strategy must be a function such as numpyro.infer.init_to_value(values=...); "
                f"got {self.init_strategy!r}."
            )

    @property
    def target_accept(self) -> float:
        return DEFAULT_TARGET_ACCEPT if self.target_accept_prob is None else self.target_accept_prob

    @property
    def max_sampling_depth(self) -> int:
        return int(np.ravel(self.max_tree_depth)[-1])


@dataclass(frozen=True)
class SamplingOptions:
    """The arguments of `sample` that control its chains."""

    sampler: str
    num_warmup: int | None
    num_samples: int
    num_chains: int
    seed: int
    nuts: NutsOptions

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, "auto", "nuts", "slice")
        check_count("num_warmup", 0 if self.num_warmup is None else self.num_warmup, 0, MAX_WARMUP)
        check_count("num_samples", self.num_samples)
        check_count("num_chains", self.num_chains, maximum=MAX_CHAINS)
        check_count("seed", self.seed, 0)


def as_rho(rho: bool | Rho) -> Rho | None:
    """The settings that a `rho` argument stands for; None is standard Bayes."""
    if isinstance(rho, bool | np.bool_):
        return Rho() if rho else None
    if not isinstance(rho, Rho):
        raise ModelError(f"rho must be True, False or a Rho(...); got {rho!r}.")
    return rho


def require_rho(rho: bool | Rho, caller_name: str) -> Rho:
    settings = as_rho(rho)
    if settings is None:
        raise ModelError(f"{caller_name} has no meaning with rho=False; pass True or a Rho(...).")
    return settings
