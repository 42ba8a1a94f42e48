"""A site's diagnosis in words: what was estimated, and the remedy."""

from typing import NamedTuple

import numpy as np

from ..contamination.constants import FLAG_PROBABILITY
from ..contamination.diagnosis import (
    FITTED_VALUE,
    ROW_ORDER,
    Diagnosis,
    ResidualShape,
    diagnose_site,
)
from ..contamination.residual_summary import SiteResiduals
from ..model.reader import ModelData

# By the start of a distribution's name, one with a heavier upper tail.
_HEAVIER_TAILED_ALTERNATIVES = {
    ("Normal",): "a skewed distribution, such as a log-Normal",
    ("GammaPoisson", "NegativeBinomial"): "a Poisson with a log-Normal effect for each row",
    ("Gamma", "Exponential", "Weibull"): "a log-Normal",
    ("LogNormal",): "a Student-t for the logarithm",
    ("Poisson",): "a negative binomial",
    ("Binomial",): "a beta-binomial",
}
_TAIL_NAMES = {
    ResidualShape.BOTH_TAILS: "heavy tails on both sides",
    ResidualShape.LOWER_TAIL: "a lower tail",
    ResidualShape.UPPER_TAIL: "an upper tail",
}


class SiteReport(NamedTuple):
    """`text` is empty if there is no diagnosis. `attrs` are stored with the site's residuals."""

    text: str
    is_warning: bool
    attrs: dict[str, str | float]


def _choose_remedy(diagnosis: Diagnosis, distribution: str) -> str:
    if diagnosis.pattern_variable and diagnosis.shape is ResidualShape.BOTH_TAILS:
        return "let the variance change along it"
    if diagnosis.pattern_variable:
        return "let the mean or the variance change there"
    heavier = next(
        (v for k, v in _HEAVIER_TAILED_ALTERNATIVES.items() if distribution.startswith(k)), ""
    )
    if diagnosis.shape is ResidualShape.BOTH_TAILS and distribution.endswith(
        ("Normal", "StudentT")
    ):
        return f"use {heavier if distribution == 'LogNormal' else 'a Student-t'}"
    if diagnosis.shape is ResidualShape.LOWER_TAIL or not heavier:
        return "use a distribution with such a tail"
    return f"use {heavier}"


def _describe_diagnosis(site: str, diagnosis: Diagnosis, distribution: str, shares: str) -> str:
    shape, pattern_variable, is_far = diagnosis
    where = (
        pattern_variable
        if pattern_variable in (FITTED_VALUE, ROW_ORDER)
        else f"the covariate of {pattern_variable}"
    )
    if is_far:
        return (
            f"The flags of site '{site}' ({shares}) lie at far values of {where}. Check it for "
            "missing-value codes and units; if those values are right, its effect is not linear."
        )
    if shape.is_tail:
        finding = f"The flags of site '{site}' gather along {where}, and continue the good rows"
        if not pattern_variable:
            finding = f"Site '{site}' has {_TAIL_NAMES[shape]} that its {distribution} lacks"
        return (
            f"{finding}. The flagged rows are a tail and not errors, so the parameters describe the "
            f"bulk only: they leave out {shares}. To describe all rows, "
            f"{_choose_remedy(diagnosis, distribution)}."
        )
    if pattern_variable:
        return (
            f"The flags of site '{site}' ({shares}) gather along {where}, and the parameters describe "
            f"the other rows. If they are not errors, {_choose_remedy(diagnosis, distribution)}."
        )
    if shape is ResidualShape.CLUSTER:
        return (
            f"Site '{site}' has a separate cluster ({shares}), and the parameters describe the other "
            "rows. If they are not errors, add a covariate or a mixture component for them."
        )
    if shape is ResidualShape.ISOLATED:
        return f"Site '{site}' has isolated errors ({shares}), and the parameters describe the other rows."
    return ""


def _format_share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def report_sites(
    model_data: ModelData, residuals: tuple[SiteResiduals, ...], probability: np.ndarray
) -> list[SiteReport]:
    """One for each site that takes part. `probability` is each row's of being an outlier."""
    reports = []
    for (site, site_slice), own in zip(model_data.layout.slices, residuals, strict=True):
        weights = model_data.weights[site_slice].astype(float)
        diagnosis, is_flagged = (
            diagnose_site(own, weights, probability[site_slice]),
            probability[site_slice] > FLAG_PROBABILITY,
        )
        row_share = weights @ is_flagged / weights.sum() if weights.any() else 0.0
        attrs: dict[str, str | float] = {
            "diagnosis": diagnosis.shape.value,
            "along": diagnosis.pattern_variable,
            "row_share": row_share,
        }
        shares, values = (
            f"{_format_share(row_share)} of the rows",
            model_data.get_rows(site)[weights > 0],
        )
        if values.shape[1] == 1 and np.all(values >= 0) and values.any():
            amounts = weights[weights > 0] * values[:, 0]
            attrs["total_share"] = total_share = amounts @ is_flagged[weights > 0] / amounts.sum()
            if diagnosis.shape.is_tail:
                shares += f", which hold {_format_share(total_share)} of the total"
        name = (
            "distribution" if site.is_factor or own.distribution == "object" else own.distribution
        )
        text = _describe_diagnosis(site.name, diagnosis, name, shares)
        reports.append(SiteReport(text, diagnosis.shape.is_tail and not diagnosis.is_far, attrs))
    return reports
