"""From a model and its data to the targets that every entry point samples."""

from collections.abc import Callable

from scipy import special

from ..contamination.pilot import fit_bayes_pilot, fit_pilots
from ..errors import ModelError
from ..model.data import Arguments, Data
from ..model.reader import ModelData, read_model
from ..numerics.compilation import limit_blas_threads
from ..numerics.progress import Progress, ignore_progress
from ..settings import Background, Rho
from ..supremum.prepared import PreparedTarget, prepare_solution
from .floors import compute_fixed_floor


@limit_blas_threads
def prepare_targets(
    model_data: ModelData, rho: Rho | None, progress: Progress = ignore_progress
) -> list[PreparedTarget]:
    """A target for each solution of the contamination model, the most probable first.

    Only the automatic background depends on the solution, so any other has one target.
    """
    if rho is None:
        return [prepare_solution(model_data, None, fit_bayes_pilot(model_data), None)]
    log_floor, pilots = compute_fixed_floor(model_data, rho), fit_pilots(model_data, progress)
    if rho.background_kind is not Background.AUTO:
        others = (*pilots[0].other_modes, *(pilot.approximation.center for pilot in pilots[1:]))
        return [
            prepare_solution(model_data, rho, pilots[0]._replace(other_modes=others), log_floor)
        ]
    probabilities = special.softmax([pilot.log_evidence for pilot in pilots])
    return [
        prepare_solution(model_data, rho, pilot, pilot.log_floor, probability)
        for pilot, probability in zip(pilots, probabilities, strict=True)
    ]


def prepare_target(model_data: ModelData, rho: Rho | None) -> PreparedTarget:
    """The target of the most probable solution."""
    return prepare_targets(model_data, rho)[0]


def read_continuous_model(
    model: Callable, data: Data | Arguments, rho: Rho | None, caller_name: str
) -> ModelData:
    model_data = read_model(model, data, rho is not None)
    if model_data.layout.has_finite_state_space:
        names = [p.name for p in model_data.layout.parameters]
        raise ModelError(
            f"{caller_name} needs continuous parameters, but {names} are discrete. "
            "Use sample or exact, which enumerate them."
        )
    return model_data
