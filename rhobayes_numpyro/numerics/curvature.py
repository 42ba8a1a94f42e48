"""Whitening by a Hessian that was measured with finite differences."""

import numpy as np

MAX_CURVATURE = 1e3  # the largest factor by which one update changes a variance


def whiten_factor(factor: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factor in whose coordinates the Hessian is the identity, and the Hessian's eigenvalues.

    `hessian` is the negative Hessian in the coordinates of `factor`. Both may have leading axes.
    Probes that are far too long say nothing about the other directions, and are only shortened.
    """
    diagonal = np.abs(np.diagonal(hessian, 0, -2, -1))
    diagonal = np.where(np.isfinite(hessian).all(-1), diagonal, np.inf)[..., None]
    is_too_long = diagonal.max(-2, keepdims=True) > MAX_CURVATURE
    hessian = np.where(
        is_too_long, np.eye(len(factor.T)) * diagonal.clip(1, MAX_CURVATURE), hessian
    )
    values, vectors = np.linalg.eigh((hessian + hessian.mT) / 2)
    sds = np.sqrt(np.abs(values).clip(1 / MAX_CURVATURE))[..., None, :]
    return factor @ (vectors / sds @ vectors.mT), values
