"""Warnings on the gap, the far mass, other modes, the share of outliers and convergence."""

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from ..numerics.arrays import as_default_float
from ..optimization.modes import is_overparameterized
from ..settings import Background
from ..supremum.prepared import PreparedTarget
from ..target import compute_log_density
from .chain_sampling import TunedTarget
from .modes import Mode
from .rho_statistics import estimate_far_mass

_MAX_R_HAT = 1.2
_MAX_FAR_MASS = 0.01
_MAX_OUTLIER_SHARE = 0.2


def list_gap_warnings(prepared: PreparedTarget) -> list[str]:
    model_data, rho = prepared.model_data, prepared.rho
    messages: list[str] = []
    if rho is None:
        return messages
    if prepared.gap.mean > max(0.1, 2 * prepared.gap_tolerance):
        remedy = (
            "Use competitor='auto'."
            if rho.competitor != "auto"
            else (
                "Do not rely on these draws; a background makes the supremum much easier."
                if rho.background is None
                else "Do not rely on these draws; try tighter priors."
            )
        )
        messages.append(
            f"A harder search beats the competitor in use by {prepared.gap.mean:.2f} in log-density, on "
            f"average, so this is not the posterior of the true supremum. {remedy}"
        )
    if rho.background is None and rho.competitor == "auto" and is_overparameterized(model_data):
        messages.append(
            f"With {model_data.d} parameters for {model_data.n} observations a competitor can all but "
            "interpolate the data, and the paper's posterior is close to the prior. Use the default "
            "background, under which the competitor pays for its prior."
        )
    return messages


def _list_share_warnings(prepared: PreparedTarget) -> list[str]:
    messages = []
    share = np.average(prepared.pilot.outlier_log_odds > 0, weights=prepared.model_data.weights)
    if (
        prepared.rho
        and prepared.rho.background_kind is Background.AUTO
        and share > _MAX_OUTLIER_SHARE
    ):
        messages.append(
            f"{share:.0%} of the observations were set aside. Unless you expect that many bad "
            "values, the model itself is probably wrong: look at outliers(fit) for a missing group, "
            "covariate or overdispersion."
        )
    return messages


def _list_mode_warnings(modes: list[Mode]) -> list[str]:
    others = [m for m in modes[1:] if m.log_mass > modes[0].log_mass - 3]
    if not others:
        return []
    share = 1 - special.softmax([m.log_mass for m in (modes[0], *others)])[0]
    return [
        f"The posterior has at least {len(others) + 1} separate modes, and the draws cover one; the "
        f"others hold about {share:.0%} of the mass. If they only swap labels or signs, order those "
        "parameters in the prior. Otherwise fit each mode with a prior that selects it."
    ]


def list_target_warnings(prepared: PreparedTarget, modes: list[Mode], far_mass: float) -> list[str]:
    messages = (
        list_gap_warnings(prepared) + _list_share_warnings(prepared) + _list_mode_warnings(modes)
    )
    if prepared.pilot.has_unvisited_modes:
        messages.append(
            "The posterior has more modes than the search could visit, and a higher one may have been "
            "missed. Narrow the priors of any period, frequency or position."
        )
    if far_mass > _MAX_FAR_MASS:
        messages.append(
            f"About {far_mass:.0%} of the posterior mass lies in the flat region far from the data, where "
            "it equals the prior and chains rarely go. Use less vague priors, or more observations."
        )
    return messages


def list_tuned_warnings(tuned: TunedTarget) -> list[str]:
    """`list_target_warnings` where the final draws are another sampler's: at the tuning draws instead."""
    prepared, far_mass = tuned.prepared, 0.0
    if prepared.rho is not None:
        log_density = np.array([compute_log_density(prepared.target, t) for t in tuned.thetas])
        far_mass = estimate_far_mass(prepared, tuned.thetas, log_density)
    return list_target_warnings(prepared, tuned.modes, far_mass)


def find_unmixed_elements(chains: np.ndarray) -> np.ndarray:
    """For each element of θ. Short chains are not judged."""
    if chains.shape[1] < 200:
        return np.zeros(chains.shape[2], bool)
    if len(chains) == 1:  # ArviZ needs two chains, so the halves of a single one are compared
        chains = chains[:, chains.shape[1] % 2 :].reshape(2, -1, chains.shape[2])
    # Screen with split R-hat, since the rank-normalised one is 20 times slower.
    draws = np.moveaxis(chains, -1, 0)
    folded = np.abs(draws - draws.mean((1, 2), keepdims=True))
    has_unmixed_chains = (
        np.fmax(*(array_stats.rhat(v, method="split") for v in (draws, folded))) > 1.02
    )
    if has_unmixed_chains.any():
        has_unmixed_chains[has_unmixed_chains] = (
            array_stats.rhat(draws[has_unmixed_chains]) > _MAX_R_HAT
        )
    return has_unmixed_chains


def list_draw_warnings(
    prepared: PreparedTarget, chains: np.ndarray, divergence_rate: float
) -> list[str]:
    """`chains` holds θ by chain and draw."""
    thetas, messages = chains.reshape(-1, prepared.model_data.d), []

    def find_site(mask: np.ndarray) -> str:
        return next(k for k, v in prepared.model_data.model.split(mask).items() if v.any())

    if divergence_rate > 0.01:
        messages.append(
            f"{divergence_rate:.1%} of the transitions diverged. Reparameterise the model, for instance "
            "with non-centred group effects."
        )
    if (is_unmixed := find_unmixed_elements(chains)).any():
        messages.append(
            f"The chains disagree about site '{find_site(is_unmixed)}' (R-hat above "
            f"{_MAX_R_HAT}). Do not rely on "
            "these draws: raise num_warmup, reparameterise, or call numpyro.enable_x64() first."
        )
    if (is_coarse := thetas.std(0) < 8 * np.spacing(np.abs(as_default_float(thetas[0])))).any():
        messages.append(
            f"The posterior of site '{find_site(is_coarse)}' is about as narrow as the rounding error of its "
            "value. Call numpyro.enable_x64() first, or centre the data."
        )
    is_diffuse = thetas.std(0) > 20 * prepared.pilot.approximation.sd
    if prepared.rho and prepared.shares_pilot_mode and is_diffuse.any():
        messages.append(
            f"So few observations inform site '{find_site(is_diffuse)}' that they may all be outliers, and "
            "its posterior is partly its prior. Use a less vague prior, or pool rare categories."
        )
    return messages
