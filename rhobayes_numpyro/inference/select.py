"""Model selection (Baraud and Birgé 2020, section 8)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from ..contamination.pilot import fit_pilots
from ..errors import ModelError, emit_warnings
from ..hellinger.bounds import compute_paper_penalty
from ..model.consistency import check_same_observations
from ..model.data import Data
from ..model.reader import ModelData, read_model
from ..numerics.compilation import limit_blas_threads
from ..numerics.progress import Progress, make_progress_bar
from ..results.container import Fit
from ..results.export import Exporter
from ..results.model_average import average_predictions
from ..settings import Background, NutsOptions, Rho, SamplingOptions, require_rho
from ..supremum.prepared import PreparedTarget, prepare_solution, replace_candidate_sets
from ..validation import check_choice, check_count, check_draw_memory
from .assembly import assemble_fit
from .evidence import estimate_log_evidence
from .fit_warnings import find_unmixed_elements
from .floors import compute_fixed_floor
from .solution_sampling import sample_solutions

_PENALTIES: dict[str, Callable[[ModelData, float], float]] = {
    "light": lambda model_data, beta: 2 * np.log1p(model_data.d) / beta,
    "dimension": lambda model_data, beta: model_data.d * np.log(2) / beta,
    "paper": lambda model_data, beta: compute_paper_penalty(model_data.n, model_data.d, beta),
}
_MAX_EVIDENCE_VARIANCE = 0.02  # the variance of a log-evidence


@dataclass(frozen=True)
class Selection:
    """The models' posterior `probabilities`, their Monte Carlo `errors`, and each model's draws."""

    probabilities: pd.Series
    errors: pd.Series
    penalties: pd.Series
    fits: dict[str, Fit]
    models: Mapping[str, Callable] = field(repr=False)

    def __repr__(self) -> str:
        columns = {
            "probability": self.probabilities,
            "error": self.errors,
            "penalty": self.penalties,
        }
        return pd.DataFrame(columns).to_string(float_format="{:.3g}".format)

    def predict(self, data: Data = None, seed: int = 0) -> xr.Dataset:
        """Model-averaged draws of the sites that all models share; "model" says whose each is."""
        return average_predictions(
            self.fits, self.models, self.probabilities.to_numpy(), data, seed
        )


def _resolve_penalties(
    model_data_by_name: dict[str, ModelData],
    penalties: Mapping[str, float] | str | None,
    beta: float,
) -> pd.Series:
    if isinstance(penalties, Mapping | pd.Series):
        values = pd.to_numeric(pd.Series(penalties), errors="coerce")
        if (
            set(values.index) != set(model_data_by_name)
            or not (np.isfinite(values) & (values >= 0)).all()
        ):
            raise ModelError(
                "penalties must give a non-negative number for each of "
                f"{list(model_data_by_name)}; got {penalties!r}."
            )
        return values[list(model_data_by_name)].astype(float)
    rule = "light" if penalties is None else penalties
    check_choice("penalties, unless a dict,", rule, *_PENALTIES)
    return pd.Series(
        {
            name: _PENALTIES[rule](model_data, beta)
            for name, model_data in model_data_by_name.items()
        }
    )


def _prepare_models(
    model_data_by_name: dict[str, ModelData], rho: Rho, progress: Progress
) -> list[PreparedTarget]:
    """Each model's most probable solution, under the floor of the model with the highest evidence."""
    pairs = [(one, fit_pilots(one, progress)[0]) for one in model_data_by_name.values()]
    best_data, best = max(pairs, key=lambda pair: pair[1].log_evidence)
    has_automatic_background = rho.background_kind is Background.AUTO
    log_floor = best.log_floor if has_automatic_background else compute_fixed_floor(best_data, rho)
    prepared_targets = [
        prepare_solution(
            model_data,
            rho,
            pilot._replace(log_floor=best.log_floor, outlier_log_odds=best.outlier_log_odds),
            log_floor,
        )
        for model_data, pilot in pairs
    ]
    candidate_sets = tuple(prepared.candidates for prepared in prepared_targets)
    # Another model's competitor takes the target away from its Normal approximation.
    return [
        replace(
            one,
            candidate_sets=candidate_sets,
            own_index=index,
            laplace_error=max(one.laplace_error, 1.0),
        )
        for index, one in enumerate(prepared_targets)
    ]


@limit_blas_threads
def select(
    models: Mapping[str, Callable],
    data: Data = None,
    rho: bool | Rho = True,
    penalties: Mapping[str, float] | str | None = None,
    *,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
) -> Selection:
    """The joint ρ-posterior of several models of the same observations.

    The competitor ranges over all the models, less its model's penalty, and model m has prior
    weight exp(−β pen(m)).

    Parameters
    ----------
    models
        A dict from name to NumPyro model.
    data
        A dict of the model's keyword arguments, a tuple of its positional ones, or a data frame.
    rho
        True for the default ρ-posterior, or a `Rho`.
    penalties
        A dict by name, or a rule for d parameters: "light" (the default, 2 log(1 + d) / β),
        "dimension" (d log 2 / β) or "paper" (section 8.3, which in practice always picks the
        smallest model).
    num_warmup
        Draws of each chain that are discarded. By default 30 to 500, by how close to Normal the
        posterior is.
    num_samples, num_chains
        The draws of each chain, and the number of chains.
    seed
        The seed of the random number generator.
    progress_bar
        Whether to show a progress bar after one second.

    Returns
    -------
    Selection
        The models' probabilities and fits.

    Raises
    ------
    ModelError
        As for `sample`, and if the models do not observe the same values.

    Examples
    --------
    >>> import rhobayes_numpyro as rb
    >>> from rhobayes_numpyro.demo import NEWCOMB, model
    >>> models = {"first": model, "second": model}
    >>> found = rb.select(models, {"y": NEWCOMB}, progress_bar=False)
    >>> found.probabilities.round(1).tolist()
    [0.5, 0.5]
    """
    rho_settings = require_rho(rho, "select")
    options = SamplingOptions("auto", num_warmup, num_samples, num_chains, seed, NutsOptions())
    check_count("num_samples", num_samples, 20)
    if not isinstance(models, Mapping) or not models:
        raise ModelError(f"models must be a dict from name to model; got {models!r}.")
    if rho_settings.competitor != "auto":
        raise ModelError("select searches every model for its competitor; use competitor='auto'.")
    model_data_by_name = {name: read_model(model, data) for name, model in models.items()}
    check_same_observations(model_data_by_name)
    for model_data in model_data_by_name.values():
        check_draw_memory(num_chains, num_warmup or 0, model_data.d, "num_warmup")
    # Sort the models, because each run can refine the others' competitors.
    model_data_by_name = dict(
        sorted(model_data_by_name.items(), key=lambda item: (item[1].d, str(item[0])))
    )
    penalty_series = _resolve_penalties(model_data_by_name, penalties, rho_settings.beta)
    exporters = {
        name: Exporter(p, (num_chains, num_samples), None, None)
        for name, p in model_data_by_name.items()
    }
    fits, warning_messages, evidence = {}, {}, []
    offsets, solutions = (penalty_series - penalty_series.min()).to_numpy(), {}
    with make_progress_bar("selection", progress_bar) as bar:
        prepared_targets = _prepare_models(model_data_by_name, rho_settings, bar.update)
        candidate_sets = prepared_targets[0].candidate_sets
        for name, prepared in zip(model_data_by_name, prepared_targets, strict=True):
            prepared = replace_candidate_sets(prepared, candidate_sets, offsets)
            rng = np.random.default_rng(seed)
            (solutions[name],) = sample_solutions([prepared], options, rng, bar)
            candidate_sets = solutions[name].prepared.candidate_sets
            fits[name], warning_messages[name] = assemble_fit(
                [solutions[name]], exporters[name], rng
            )
            evidence.append(estimate_log_evidence(solutions[name], np.random.default_rng(seed)))
    log_evidences, variance = np.array(evidence).T
    log_p = special.log_softmax(log_evidences - rho_settings.beta * offsets)
    p = np.exp(log_p)
    errors = p * (variance * (1 - 2 * p) + variance @ p**2).clip(0) ** 0.5
    for name, log_probability, is_imprecise in zip(
        model_data_by_name, log_p, variance > _MAX_EVIDENCE_VARIANCE, strict=True
    ):
        if is_imprecise:
            warning_messages[name].append(
                "Its evidence rests on few effective draws; treat it as imprecise."
            )
        # Chains that have failed understate the evidence, so they warn at a low probability too.
        is_sampled = not model_data_by_name[name].layout.has_finite_state_space
        has_failed = is_imprecise or (
            is_sampled and find_unmixed_elements(solutions[name].theta).any()
        )
        if log_probability > (-40 if has_failed else np.log(0.01)):
            emit_warnings([f"Model '{name}': {message}" for message in warning_messages[name]])
    table = pd.DataFrame({"probability": p, "error": errors, "penalty": penalty_series}).reindex(
        list(models)
    )
    probabilities, errors, penalty_series = (table[column].rename(None) for column in table)
    return Selection(
        probabilities, errors, penalty_series, {name: fits[name] for name in models}, dict(models)
    )
