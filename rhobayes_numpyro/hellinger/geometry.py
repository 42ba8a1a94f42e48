"""The Hellinger geometry of one model's parameter space."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
from numpyro import handlers
from scipy import special, stats

from ..errors import ModelError
from ..model.consistency import select_parameter_values
from ..model.data import Data
from ..model.density import unwrap_distribution
from ..model.program import Model
from ..model.reader import ModelData, draw_from_prior, read_model
from ..numerics.arrays import as_default_float
from ..numerics.compilation import jit_program
from ..optimization.derivative_free import compute_scores, enumerate_thetas
from ..results.container import Fit, get_flat_draws
from ..results.estimate import Estimate
from ..settings import Grid
from ..validation import check_count, check_positive
from .affinities import compute_closed_h2, sample_h2
from .censoring import CensoredRecord, estimate_limits, get_censoring_sign
from .distances import to_float64
from .risk import Loss, make_risk, minimize_risk


@functools.partial(jit_program, static=("has_parameter_dependent_support",))
def _compute_distances(
    model: Model,
    weights: jax.Array,
    theta: jax.Array,
    others: jax.Array,
    limits: dict,
    has_parameter_dependent_support: bool,
) -> jax.Array:
    """In double precision, because a small distance is a difference of large terms."""

    def get_distributions(theta: jax.Array) -> list:
        with jax.enable_x64(theta.dtype == np.float64):  # the model itself runs as it was fitted
            trace = model.trace(theta)
        fns = {site.name: to_float64(trace[site.name]["fn"]) for site in model.layout.sites}
        fns |= {
            name: CensoredRecord(fns[name], to_float64(limit)) for name, limit in limits.items()
        }
        return list(fns.values())

    first, weights = get_distributions(theta), to_float64(weights)

    def compute_distance(other: jax.Array) -> jax.Array:
        parts = []
        for site, p, q in zip(model.layout.sites, first, get_distributions(other), strict=True):
            h2 = compute_closed_h2(p, q)
            if h2 is None:  # one key for all pairs, so that the distance is a fixed function
                count = max(4096 // int(np.prod(p.batch_shape)), 4)
                h2 = sample_h2(
                    p, q, jax.random.key(0), count, has_parameter_dependent_support
                ).mean(0)
            parts.append(jnp.broadcast_to(h2, site.shape).ravel())
        h2 = jnp.where(weights > 0, jnp.nan_to_num(jnp.concatenate(parts), nan=1.0), 0)
        return jnp.sqrt(h2 @ weights / weights.sum())

    return jax.lax.map(
        compute_distance, others, batch_size=int(np.clip(2**20 // len(weights), 1, 32))
    )


def _find_limits(model_data: ModelData) -> dict[str, np.ndarray]:
    """By censored site, the limit at which each row would be censored."""
    model, limits = model_data.model, {}
    indicators = jax.device_get(_get_indicators(model))
    for site, site_slice in model_data.layout.slices:
        if site.name in indicators:
            sign, censored = indicators[site.name]
            values = sign * np.nan_to_num(model_data.get_rows(site)[:, 0].astype(float))
            found = estimate_limits(values, censored, model_data.weights[site_slice].astype(float))
            limits[site.name] = as_default_float(sign * found).reshape(site.shape)
    return limits


@functools.partial(jit_program, optimization_level=0)
def _get_indicators(model: Model) -> dict[str, tuple]:
    """By censored site, the side that it is censored on and each row's indicator."""
    trace, found = model.trace(model.get_generic_theta()), {}
    for site in model.layout.sites:
        if sign := get_censoring_sign(fn := trace[site.name]["fn"]):
            found[site.name] = (
                sign,
                jnp.broadcast_to(unwrap_distribution(fn).censored, site.shape).ravel(),
            )
    return found


@jit_program
def _to_thetas(model: Model, values: dict) -> jax.Array:
    return jax.vmap(lambda one: model.unconstrain(model.trace_values(one)))(values)


@jit_program
def _to_values(model: Model, thetas: jax.Array) -> dict:
    return jax.vmap(model.constrain)(thetas)


class Geometry:
    """Hellinger distances between parameter values of one model.

    h² is averaged over the observations in `data`. Parameter values are dicts of constrained values
    by site. A fit may be a ρ or an ordinary one.

    Parameters
    ----------
    model
        A NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.

    Raises
    ------
    ModelError
        If an observed site has no distribution to draw from.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
    >>> round(geometry.distance({"mu": 0, "sigma": 1}, {"mu": 1, "sigma": 1}), 3)
    0.343
    """

    def __init__(self, model: Callable, data: Data = None) -> None:
        self._model, self._model_data = model, read_model(model, data, robust=False)
        for site in self._model_data.layout.sites:
            if not site.can_sample:
                raise ModelError(
                    f"Site '{site.name}' has no distribution to draw from, which a Hellinger distance "
                    "needs. Write it as one NumPyro distribution with a sample method, such as a mixture."
                )
        self._limits = _find_limits(self._model_data)

    def _unconstrain_values(self, values: Mapping[str, ArrayLike], leading: int = 1) -> np.ndarray:
        checked = select_parameter_values(
            self._model_data, dict(values), "the parameter values", leading
        )
        batch = {
            name: as_default_float(v) if leading else as_default_float(v)[None]
            for name, v in checked.items()
        }
        return np.asarray(_to_thetas(self._model_data.model, batch), float)

    def _compute_distances_from(self, theta: np.ndarray, others: np.ndarray) -> np.ndarray:
        model_data = self._model_data
        arrays = [as_default_float(v) for v in (model_data.weights, theta, others)]
        with jax.enable_x64(True):
            return np.asarray(
                _compute_distances(
                    model_data.model,
                    *arrays,
                    self._limits,
                    has_parameter_dependent_support=model_data.has_parameter_dependent_support,
                )
            )

    def distance(self, a: Mapping[str, ArrayLike], b: Mapping[str, ArrayLike]) -> float:
        """The Hellinger distance h(t_a, t_b).

        Parameters
        ----------
        a, b
            Constrained parameter values, by site.

        Returns
        -------
        float

        Raises
        ------
        ModelError
            If a parameter is missing or has another shape.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> round(geometry.distance({"mu": 28, "sigma": 5}, {"mu": 33, "sigma": 5}), 3)
        0.343
        """
        return float(
            self._compute_distances_from(
                self._unconstrain_values(a, 0)[0], self._unconstrain_values(b, 0)
            )[0]
        )

    def distances(self, centre: Mapping[str, ArrayLike], fit: Fit) -> np.ndarray:
        """The distance from `centre` to each of the fit's draws.

        Parameters
        ----------
        centre
            Constrained parameter values, by site.
        fit
            A ρ or an ordinary fit of this model.

        Returns
        -------
        numpy.ndarray
            One value for each draw, chain by chain.

        Raises
        ------
        ModelError
            If a parameter is missing or has another shape.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
        >>> geometry.distances({"mu": 28, "sigma": 5}, fit).shape
        (4000,)
        """
        return self._compute_distances_from(
            self._unconstrain_values(centre, 0)[0], self._unconstrain_values(self._get_draws(fit))
        )

    def _get_draws(self, fit: Fit) -> dict[str, np.ndarray]:
        return get_flat_draws(fit, [p.name for p in self._model_data.layout.parameters])

    def ball_mass(self, fit: Fit, centre: Mapping[str, ArrayLike], radius: float) -> float:
        """The posterior mass of a closed Hellinger ball.

        Parameters
        ----------
        fit
            A ρ or an ordinary fit of this model.
        centre
            Constrained parameter values, by site.
        radius
            A Hellinger distance, from 0 to 1.

        Returns
        -------
        float

        Raises
        ------
        ModelError
            If a parameter is missing or has another shape.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
        >>> round(geometry.ball_mass(fit, {"mu": 28, "sigma": 5}, 0.3), 2)
        1.0
        """
        return float(np.mean(self.distances(centre, fit) <= radius))

    def credible_radius(
        self, fit: Fit, centre: Mapping[str, ArrayLike] | None = None, level: float = 0.95
    ) -> float:
        """The radius of the ball that holds `level` of the posterior.

        Parameters
        ----------
        fit
            A ρ or an ordinary fit of this model.
        centre
            Constrained parameter values, by site. By default, the Bayes estimator.
        level
            A probability.

        Returns
        -------
        float

        Raises
        ------
        ModelError
            If a parameter is missing or has another shape, or `level` is not in (0, 1].

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
        >>> round(geometry.credible_radius(fit, {"mu": 28, "sigma": 5}), 1)
        0.1
        """
        if not 0 < level <= 1:
            raise ModelError(f"level must be in (0, 1]; got {level!r}.")
        centre = self.bayes_estimate(fit) if centre is None else centre
        return float(np.quantile(self.distances(centre, fit), level))

    def bayes_estimate(self, fit: Fit, loss: Loss = 2.0) -> Estimate:
        """The minimiser of the posterior mean of w(h) (Birgé 2014, equation 1.1).

        Parameters
        ----------
        fit
            A ρ or an ordinary fit of this model.
        loss
            δ for w(z) = z^δ, (δ, θ) for exp(θ z^δ) − 1, or a function on NumPy arrays.

        Returns
        -------
        Estimate
            A dict by site, whose attribute `value` is the posterior risk that it reaches.

        Raises
        ------
        ModelError
            If the fit lacks a parameter, or δ or θ is not positive.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> fit = rb.sample(model, {"y": NEWCOMB}, progress_bar=False)
        >>> round(float(geometry.bayes_estimate(fit)["mu"]))
        28
        """
        (monotone_risk, mean_loss), model_data = make_risk(loss), self._model_data
        thetas = self._unconstrain_values(self._get_draws(fit))

        def compute_risk(theta: np.ndarray) -> float:
            return float(monotone_risk(self._compute_distances_from(theta, thetas)))

        pool = (
            enumerate_thetas(model_data)
            if model_data.layout.has_finite_state_space
            else np.r_[thetas.mean(0)[None], thetas[:: len(thetas) // 8 + 1]]
        )
        best = min(pool, key=compute_risk)
        if not model_data.layout.has_finite_state_space:
            best = minimize_risk(compute_risk, best, thetas)
        return Estimate(model_data.model, best, float(mean_loss(compute_risk(best))))

    def net(self, epsilon: float, candidates: Grid | None = None, most: int = 4096) -> Grid:
        """An ε-net: every candidate is within ε of it, and its points are more than ε apart.

        Parameters
        ----------
        epsilon
            A Hellinger distance.
        candidates
            By default, 8,192 draws from the prior.
        most
            The largest number of points.

        Returns
        -------
        Grid

        Raises
        ------
        ModelError
            If the net needs more than `most` points.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> grid = rb.Grid({"mu": [20, 20.1, 28], "sigma": [5, 5, 5]})
        >>> len(geometry.net(0.1, grid))
        2
        """
        check_positive("epsilon", epsilon)
        check_count("most", most)
        model_data = self._model_data
        pool = (
            draw_from_prior(model_data, np.random.default_rng(0), 32)
            if candidates is None
            else self._unconstrain_values(candidates.values)
        )
        chosen, nearest = [0], self._compute_distances_from(pool[0], pool)
        while nearest.max() > epsilon:
            if len(chosen) == most:
                raise ModelError(
                    f"An ε-net with epsilon={epsilon} needs more than {most} points. Raise epsilon or "
                    "`most`, or narrow the prior."
                )
            chosen.append(int(nearest.argmax()))
            nearest = np.minimum(nearest, self._compute_distances_from(pool[chosen[-1]], pool))
        if candidates is not None:
            return Grid({name: values[chosen] for name, values in candidates.values.items()})
        return Grid(jax.device_get(_to_values(model_data.model, as_default_float(pool[chosen]))))

    def finite_model(self, net: Grid) -> Callable:
        """The model with a uniform prior on finitely many points.

        Parameters
        ----------
        net
            The points, such as those of `net`.

        Returns
        -------
        Callable
            A NumPyro model, whose site "index" says which point holds.

        Raises
        ------
        ModelError
            When that model is fitted, if `net` has more than 4,096 points.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> grid = rb.Grid({"mu": [20, 20.1, 28], "sigma": [5, 5, 5]})
        >>> int(rb.estimate(geometry.finite_model(grid), {"y": NEWCOMB})["index"])
        2
        """

        @functools.wraps(self._model)
        def model(*args: Any, **kwargs: Any) -> Any:
            index = numpyro.sample(
                "index", numpyro.distributions.Categorical(logits=jnp.zeros(len(net)))
            )
            values = {
                k: numpyro.deterministic(k, jnp.asarray(v)[index]) for k, v in net.values.items()
            }
            return handlers.block(handlers.substitute(self._model, values), hide=list(values))(
                *args, **kwargs
            )

        return model

    def prior_radius(
        self, centre: Mapping[str, ArrayLike], n: int | None = None, beta: float = 4.0
    ) -> float:
        """η_n(t) of Baraud and Birgé (2020, Definition 2).

        Beyond this radius, doubling a ball multiplies its prior mass by at most exp(β n η² / 8).

        Parameters
        ----------
        centre
            Constrained parameter values, by site.
        n
            The number of observations. By default, that of the data.
        beta
            β.

        Returns
        -------
        float

        Raises
        ------
        ModelError
            If the prior has no mass near `centre`, or `n` or `beta` is not positive.

        Examples
        --------
        >>> import rhobayes_numpyro as rb
        >>> from rhobayes_numpyro.demo import NEWCOMB, model
        >>> geometry = rb.Geometry(model, {"y": NEWCOMB})
        >>> 0 < geometry.prior_radius({"mu": 28, "sigma": 5}) < 0.5
        True
        """
        n = self._model_data.n if n is None else n
        check_count("n", n)
        check_positive("beta", beta)
        h, log_weights = self._sample_prior_distances(
            self._unconstrain_values(centre, 0)[0], 0.5 / np.sqrt(n * beta)
        )
        order = np.argsort(h)
        log_mass = np.r_[-np.inf, np.logaddexp.accumulate(log_weights[order])]
        radii = np.geomspace(0.5 / np.sqrt(n * beta), 1, 2000)
        inner, outer = (log_mass[np.searchsorted(h[order], k * radii, "right")] for k in (1, 2))
        return float(radii[outer > inner + beta / 8 * n * radii**2].max(initial=0))

    def _sample_prior_distances(
        self, theta: np.ndarray, smallest: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Distances and log-weights of an importance sample that resolves ever smaller balls."""
        model_data, rng = self._model_data, np.random.default_rng(0)
        if model_data.layout.has_finite_state_space:
            points = enumerate_thetas(model_data)
            return self._compute_distances_from(theta, points), compute_scores(
                model_data, lambda log_prior, l: log_prior, points
            )
        point_sets, proposals = (
            [np.resize(draw_from_prior(model_data, rng, 16), (4096, model_data.d))],
            [],
        )
        h = [self._compute_distances_from(theta, point_sets[0])]
        while np.quantile(h[-1], 0.2) > smallest:
            if len(point_sets) == 40 + 10 * model_data.d:
                raise ModelError(
                    f"No draws came within distance {smallest:.2g} of the centre. Check that the prior "
                    "covers it, or narrow the prior."
                )
            # Far from θ every distance rounds to 1, and the parameters' own distance decides.
            offsets = point_sets[-1] - theta
            span = np.sum(offsets**2 / np.mean(offsets**2, 0), 1)
            near = offsets[np.lexsort((span, h[-1]))[:800]]
            root = np.linalg.cholesky(1.2 * near.T @ near / len(near))
            proposals.append(stats.multivariate_normal(theta, stats.Covariance.from_cholesky(root)))
            point_sets.append(proposals[-1].rvs(4096, rng).reshape(4096, -1))
            h.append(self._compute_distances_from(theta, point_sets[-1]))
        points = np.concatenate(point_sets)
        log_prior = compute_scores(model_data, lambda log_prior, l: log_prior, points)
        mixture = special.logsumexp([log_prior, *(q.logpdf(points) for q in proposals)], 0)
        return np.concatenate(h), log_prior - mixture
