"""Multilevel scenarios drawn at random: structure, group count, parameterisation and contamination.

A scenario is a function of its stream and index alone, as in `random_scenarios`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample
from scipy import special

from tests.support import scenarios
from tests.support.random_scenarios import (
    COVARIATE_KINDS,
    STREAMS,
    Scenario,
    contaminate_covariates,
    draw_outlier_mask,
)

ROW_COUNTS = {8: 100, 30: 200, 200: 1200}  # by group count
STRUCTURES = (
    "intercepts",
    "correlated slopes",
    "nested",
    "crossed",
    "poisson",
    "logistic",
    "nonlinear",
    "meta-analysis",
    "random walk",
)
KINDS = ("none", "shift 6", "sentinel in y", *COVARIATE_KINDS, "outlying groups")
SHARES = (0.05, 0.1, 0.15)
ITEM_COUNT = 10
CURVE_TOP = 20


def sample_effects(name, count, centered, student):
    """`count` effects of mean 0, and their scale `tau_<name>`."""
    tau = sample(f"tau_{name}", dist.HalfNormal(2))
    family = (
        partial(dist.StudentT, sample(f"nu_{name}", dist.Gamma(2, 0.1))) if student else dist.Normal
    )
    with plate(f"{name}_index", count):
        effects = sample(name, family(0, tau if centered else 1))
    return (effects if centered else tau * effects), tau


def multilevel_model(
    X, group, item, se, y, *, structure, group_count, centered=False, student=False
):
    """`student` gives the rewrite that has Student-t effects and, for Normal noise, Student-t noise."""
    draw = partial(sample_effects, centered=centered, student=student)
    effects, tau = draw("group", group_count)
    eta = scenarios.sample_predictor(X)
    eta += (jnp.cumsum(effects) if structure == "random walk" else effects)[group]
    if structure == "correlated slopes":
        r, (slopes, tau_slope) = sample("r", dist.Uniform(-1, 1)), draw("slope", group_count)
        eta += (r * tau_slope / tau * effects + jnp.sqrt(1 - r**2) * slopes)[group] * X[:, 1]
    elif structure == "nested":
        eta += draw("subgroup", 2 * group_count)[0][2 * group + item % 2]
    elif structure == "crossed":
        eta += draw("item", ITEM_COUNT)[0][item]
    elif structure == "nonlinear":
        eta = CURVE_TOP * jax.nn.sigmoid(eta)

    if structure == "poisson":
        response = dist.Poisson(jnp.exp(eta))
    elif structure == "logistic":
        response = dist.Bernoulli(logits=eta)
    else:
        scale = se if structure == "meta-analysis" else sample("sigma", dist.HalfNormal(5))
        response = (scenarios.sample_student_noise if student else dist.Normal)(eta, scale)
    sample("y", response, obs=y)


def draw_groups(rng, group_count, row_count):
    """Unbalanced sizes. A tenth of the groups have one row."""
    shares = rng.gamma(2, size=group_count) * (np.arange(group_count) % 10 > 0)
    sizes = 1 + rng.multinomial(row_count - group_count, shares / shares.sum())
    return rng.permutation(np.repeat(np.arange(group_count), sizes))


def draw_predictor(rng, structure, X, group, item, group_shifts):
    """The linear predictor and its true parameters. `group_shifts` are in group sds."""
    unit = 0.3 if structure in ("poisson", "nonlinear") else 1.0
    truth = {
        "a": unit * rng.uniform(-1, 1) + 2 * (structure == "poisson"),
        "b": unit * rng.uniform(0.7, 1.4, 2) * rng.choice([-1, 1], 2),
    }

    def draw_effects(name, count):
        truth[f"tau_{name}"] = unit * rng.uniform(0.5, 1.2)
        return truth[f"tau_{name}"] * rng.normal(size=count)

    group_count = len(group_shifts)
    effects = draw_effects("group", group_count)
    shifted = effects + truth["tau_group"] * group_shifts
    eta = truth["a"] + X @ truth["b"]
    eta += (np.cumsum(effects) + shifted - effects if structure == "random walk" else shifted)[
        group
    ]
    if structure == "correlated slopes":
        slopes, r = (
            draw_effects("slope", group_count),
            truth.setdefault("r", rng.uniform(-0.6, 0.6)),
        )
        shared = r * truth["tau_slope"] / truth["tau_group"] * effects
        eta += (shared + np.sqrt(1 - r**2) * slopes)[group] * X[:, 1]
    elif structure == "nested":
        eta += draw_effects("subgroup", 2 * group_count)[2 * group + item % 2]
    elif structure == "crossed":
        eta += draw_effects("item", ITEM_COUNT)[item]
    return eta, truth


def draw_response(rng, structure, eta, sigma):
    """The response and its sd. `sigma` is that of Normal noise."""
    if structure == "poisson":
        return rng.poisson(np.exp(eta)), np.exp(eta / 2)
    if structure == "logistic":
        return rng.binomial(1, special.expit(eta)), 0.5
    mean = CURVE_TOP * special.expit(eta) if structure == "nonlinear" else eta
    return rng.normal(mean, sigma), sigma


def draw_scenario(stream, index, structure=None):
    """Every row of an outlying group counts as an outlier, so the oracle masks the group."""
    rng = np.random.default_rng([STREAMS[stream], index, 1])
    drawn = str(rng.choice(STRUCTURES))
    structure = structure or drawn
    kind = str(rng.choice([k for k in KINDS if (structure, k) != ("logistic", "shift 6")]))
    group_count, share = int(rng.choice(list(ROW_COUNTS))), rng.choice(SHARES) * (kind != "none")
    is_meta_analysis, centered = structure == "meta-analysis", bool(rng.integers(2))
    n = group_count if is_meta_analysis else ROW_COUNTS[group_count]
    X, group = scenarios.draw_covariates(rng, n, 2), draw_groups(rng, group_count, n)
    item, se, sigma = (
        rng.integers(ITEM_COUNT, size=n),
        rng.lognormal(-1, 0.5, n),
        rng.uniform(0.5, 1.5),
    )

    sign = 1 if structure == "poisson" else rng.choice([-1, 1])
    has_outlying_groups, group_shifts = kind == "outlying groups", np.zeros(group_count)
    if has_outlying_groups:
        group_shifts = draw_outlier_mask(rng, kind, share, group_shifts) * sign * rng.uniform(6, 10)
    is_outlier = (
        group_shifts[group] != 0 if has_outlying_groups else draw_outlier_mask(rng, kind, share, se)
    )
    eta, truth = draw_predictor(rng, structure, X, group, item, group_shifts)
    good_y, sd = draw_response(rng, structure, eta, se if is_meta_analysis else sigma)
    if structure not in ("poisson", "logistic", "meta-analysis"):
        truth["sigma"] = sigma
    if is_meta_analysis:  # a study's own effect would absorb a shift of 6 standard errors
        sd = np.hypot(sd, truth["tau_group"])
    bad_y = {"shift 6": good_y + sign * 6 * sd, "sentinel in y": 9999}.get(kind, good_y)

    clean = {"X": X, "group": group, "item": item, "se": se, "y": good_y}
    data = clean | {
        "X": contaminate_covariates(rng, kind, X, is_outlier),
        "y": np.where(is_outlier, bad_y, good_y).astype(good_y.dtype),
    }
    model = partial(
        multilevel_model, structure=structure, group_count=group_count, centered=centered
    )
    labels = {"index": index, "family": structure, "n": n, "kind": kind, "share": float(share)}
    labels |= {"groups": group_count, "centered": centered}
    return Scenario(labels, scenarios.Case(model, data, truth, is_outlier), clean)
