"""A fit from the draws of each solution.

The posterior is Σ_k p_k π_k, where π_k is the ρ-posterior under the floor of solution k. Each π_k
is explored on its own, so no chain has to cross between them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..numerics.compilation import limit_blas_threads
from ..results.container import Fit
from ..results.diagnosis_text import report_sites
from ..results.export import Exporter, OutlierSummary
from ..settings import Background
from ..supremum.prepared import PreparedTarget
from ..target import compute_log_densities
from .fit_warnings import list_draw_warnings, list_gap_warnings, list_target_warnings
from .modes import Mode
from .rho_statistics import compute_outlier_probabilities, estimate_far_mass

_SUMMED_ATTRS = ("num_warmup", "num_divergences", "num_steps")  # over the solutions


class SolutionDraws(NamedTuple):
    """`theta` and `stats` have chain and draw as their leading axes.

    `stats["lp"]` may hold only the first draws; the fit then computes it on demand.
    """

    prepared: PreparedTarget
    theta: np.ndarray
    stats: dict[str, np.ndarray]
    attrs: dict[str, Any]
    modes: list[Mode]
    warning_messages: Sequence[str] = ()

    @property
    def flat_theta(self) -> np.ndarray:
        return self.theta.reshape(-1, self.theta.shape[-1])


def allocate_draws(
    prepared_targets: list[PreparedTarget], draw_count: int
) -> list[tuple[PreparedTarget, int]]:
    """Each solution with its share of a chain's draws, unless that rounds to none."""
    ends = np.rint(
        draw_count * np.cumsum([prepared.probability for prepared in prepared_targets])
    ).astype(int)
    counts = np.diff(ends, prepend=0).tolist()
    return [
        (prepared, count) for prepared, count in zip(prepared_targets, counts, strict=True) if count
    ]


def _draw_solution_indices(solutions: list[SolutionDraws], rng: np.random.Generator) -> np.ndarray:
    """By chain and draw, the solution that it comes from, in a random order."""
    ordered = np.repeat(np.arange(len(solutions)), [draws.theta.shape[1] for draws in solutions])
    return rng.permuted(np.tile(ordered, (len(solutions[0].theta), 1)), axis=1)


def _interleave_arrays(arrays: list[np.ndarray], solution_indices: np.ndarray) -> np.ndarray:
    """One array by chain and draw, from one for each solution."""
    merged = np.empty(solution_indices.shape + arrays[0].shape[2:], np.result_type(*arrays))
    for k, array in enumerate(arrays):
        merged[solution_indices == k] = array.reshape(-1, *array.shape[2:])
    return merged


def _merge_stats(
    solutions: list[SolutionDraws],
    solution_indices: np.ndarray,
    flat_theta: np.ndarray,
    log_prior: np.ndarray,
    exporter: Exporter,
) -> dict[str, Any]:
    """The sample statistics. If some draws have no log-density yet, it is computed when it is read."""
    has_all_lp = all(draws.stats["lp"].size == len(draws.flat_theta) for draws in solutions)
    stats = {
        name: _interleave_arrays([draws.stats[name] for draws in solutions], solution_indices)
        for name in solutions[0].stats
        if has_all_lp and all(name in draws.stats for draws in solutions)
    }
    rho, targets = solutions[0].prepared.rho, [draws.prepared.target for draws in solutions]

    def compute_lp(indices: np.ndarray) -> np.ndarray:
        values, sources = np.empty(indices.shape), solution_indices.take(indices)
        for k in np.unique(sources):
            values[sources == k] = compute_log_densities(
                targets[k], flat_theta[indices[sources == k]]
            )
        return values

    if not has_all_lp:
        stats["lp"] = exporter.make_lazy(compute_lp)
    if rho is None:
        return stats
    if has_all_lp:
        psi = (log_prior.reshape(exporter.shape) - stats["lp"]) / rho.beta
    else:
        psi = exporter.make_lazy(
            lambda indices: (log_prior.take(indices) - compute_lp(indices)) / rho.beta
        )
    return stats | {"psi": psi, "solution": solution_indices}


def _summarize_outliers(solutions: list[SolutionDraws], shares: np.ndarray) -> OutlierSummary:
    """The probabilities are averaged over the solutions. All else is the most probable one's."""
    prepared = solutions[0].prepared
    log_floors, probabilities = zip(
        *(compute_outlier_probabilities(draws.prepared, draws.flat_theta) for draws in solutions),
        strict=True,
    )
    probability, residuals, reports = shares @ probabilities, prepared.pilot.residuals, []
    if residuals and prepared.candidates.rho.background_kind is Background.AUTO:
        reports = report_sites(prepared.model_data, residuals, probability)
    return OutlierSummary(log_floors[0], probability, residuals, reports)


def _make_rho_attrs(solutions: list[SolutionDraws], shares: np.ndarray) -> dict[str, Any]:
    candidates, layout = solutions[0].prepared.candidates, solutions[0].prepared.model_data.layout
    gaps, far_mass = [draws.prepared.gap for draws in solutions], 0.0
    for share, draws in (
        () if layout.has_finite_state_space else zip(shares, solutions, strict=True)
    ):
        lp = draws.stats["lp"].ravel()
        far_mass += share * estimate_far_mass(draws.prepared, draws.flat_theta[: len(lp)], lp)
    return {
        "beta": float(candidates.rho.beta),
        "background": candidates.rho.background_kind.value,
        "competitor": candidates.method.value,
        "num_solutions": len(solutions),
        "sup_gap": float(shares @ [gap.mean for gap in gaps]),
        "sup_gap_max": max(float(gap.values.max()) for gap in gaps),
        "far_mass": float(far_mass),
        "ordinary_sites": "\n".join(site.name for site in layout.ordinary_sites),
    }


def _list_warnings(solutions: list[SolutionDraws], attrs: dict[str, Any]) -> list[str]:
    first = solutions[0]
    messages = list_target_warnings(first.prepared, first.modes, attrs.get("far_mass", 0.0))
    transition_count = sum(len(d.flat_theta) * d.attrs.get("thinning", 1) for d in solutions)
    divergence_rate = attrs.get("num_divergences", 0) / transition_count
    for draws in solutions:
        messages += list_gap_warnings(draws.prepared) + list(draws.warning_messages)
        if (
            not draws.prepared.model_data.layout.has_finite_state_space
            and len(draws.flat_theta) >= 20
        ):
            messages += list_draw_warnings(draws.prepared, draws.theta, divergence_rate)
    return list(dict.fromkeys(messages))


@limit_blas_threads
def assemble_fit(
    solutions: list[SolutionDraws], exporter: Exporter, rng: np.random.Generator
) -> tuple[Fit, list[str]]:
    """The fit and its warning messages. The most probable solution comes first."""
    prepared, solution_indices = solutions[0].prepared, _draw_solution_indices(solutions, rng)
    theta = _interleave_arrays([draws.theta for draws in solutions], solution_indices)
    adjusted = _interleave_arrays(
        [draws.prepared.adjustment.transform_points(draws.theta) for draws in solutions],
        solution_indices,
    )
    arrays, flat_theta = exporter.compute_arrays(adjusted, rng), theta.reshape(-1, theta.shape[-1])
    is_adjusted = any(draws.prepared.adjustment.matrix is not None for draws in solutions)
    log_prior = exporter.compute_log_prior(flat_theta) if is_adjusted else arrays["prior"][""]
    stats = _merge_stats(solutions, solution_indices, flat_theta, log_prior, exporter)
    attrs = solutions[0].attrs | {"rho": int(prepared.rho is not None)}
    attrs |= {k: sum(draws.attrs[k] for draws in solutions) for k in _SUMMED_ATTRS if k in attrs}
    outlier_summary, reports = None, []
    if prepared.rho is not None:
        shares = np.bincount(solution_indices.ravel()) / solution_indices.size
        outlier_summary = _summarize_outliers(solutions, shares)
        reports = outlier_summary.reports
        sd_ratio = np.max(adjusted.std((0, 1)) / flat_theta.std(0)) if is_adjusted else 1
        attrs |= _make_rho_attrs(solutions, shares) | {
            "sd_inflation": float(sd_ratio),
            "diagnosis": "\n".join(report.text for report in reports if report.text),
        }
    messages = _list_warnings(solutions, attrs) + [r.text for r in reports if r.is_warning]
    attrs["warnings"] = "\n".join(messages)
    return exporter.make_fit(arrays, stats, outlier_summary, attrs), messages
