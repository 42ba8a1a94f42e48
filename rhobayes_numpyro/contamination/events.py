"""Signed residuals of Normal events of several values, along one direction in the data."""

import numpy as np
import numpyro.distributions as dist

from ..model.parameters import SiteParameters

_MAX_EVENT_SIZE = 32


def has_normal_events(values: np.ndarray, parameters: SiteParameters) -> bool:
    """Whether each row of `values` is one Normal event, and the parameters are known by row."""
    size, arrays = values.shape[1], parameters.arrays
    scale_name = {dist.Normal: "scale", dist.MultivariateNormal: "scale_tril"}
    if parameters.wrappers or not {"loc", scale_name.get(parameters.distribution)} <= set(arrays):
        return False
    sizes = {array[0, 0].size for name, array in arrays.items() if name in ("loc", "scale")}
    is_square = "scale_tril" not in arrays or arrays["scale_tril"][0, 0].size == size**2
    return 1 < size <= _MAX_EVENT_SIZE and sizes <= {1, size} and is_square


def _whiten_events(values: np.ndarray, parameters: SiteParameters) -> tuple[np.ndarray, np.ndarray]:
    """The standard Normal residuals as (θ, row, value), and the matrices that whiten them."""
    size = values.shape[1]
    arrays = {k: v.reshape(*v.shape[:2], -1) for k, v in parameters.arrays.items()}
    if "scale_tril" in arrays:
        root = arrays["scale_tril"].reshape(len(arrays["loc"]), -1, size, size)
    else:
        root = arrays["scale"][..., None] * np.eye(size)
    is_valid = (np.diagonal(root, 0, 2, 3) > 0).all(-1)[..., None, None]
    inverse = np.linalg.inv(np.where(is_valid, root, np.eye(size)))
    return np.matvec(inverse, values - arrays["loc"]), inverse


def find_direction(
    values: np.ndarray, parameters: SiteParameters, weights: np.ndarray
) -> np.ndarray:
    """The principal direction of the residuals of the weighted rows, at one θ."""
    residuals, inverse = (array[0] for array in _whiten_events(values, parameters))
    units = np.nan_to_num(residuals / np.linalg.norm(residuals, axis=1, keepdims=True))
    principal = np.linalg.eigh(weights * units.T @ units)[1][:, -1]
    return np.linalg.solve(inverse[weights.argmax() % len(inverse)], principal)


def project_events(
    values: np.ndarray, parameters: SiteParameters, direction: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The residual z along `direction` given the rest of the event, and log f − log φ(z)."""
    residuals, inverse = _whiten_events(values, parameters)
    unit = inverse @ direction
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    z = np.vecdot(residuals, unit)
    rest = residuals - z[..., None] * unit
    log_scale = np.log(np.diagonal(inverse, 0, 2, 3)).sum(-1)
    return z, log_scale - (np.vecdot(rest, rest) + (len(direction) - 1) * np.log(2 * np.pi)) / 2
