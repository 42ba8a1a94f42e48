"""EM to its fixed point, by Anderson acceleration (Walker and Ni 2011).

Where outliers border on the inliers, a plain step closes only a few percent of the distance.
"""

import numpy as np

from ..numerics.arrays import tree_set, tree_take
from ..optimization.likelihood import Likelihood
from ..optimization.newton import NewtonState
from .components import CLUSTER, Context
from .em import MixtureFits, evaluate_fits, maximize_expectation
from .mixture import Mixture

_MAX_ITERATIONS = 12
_HISTORY_LENGTH = 4  # steps that an extrapolation uses
_TOLERANCE = 0.3  # the move, in sds, at which a fit has converged
_MAX_EXTRAPOLATION = 6.0  # in sds


def _pack_parameters(state: NewtonState, mixture: Mixture) -> np.ndarray:
    cluster = np.c_[mixture.mean, np.log(mixture.sd), mixture.slope]
    return np.c_[state.evaluation.theta, mixture.log_odds, cluster]


def _unpack_parameters(
    likelihood: Likelihood, context: Context, packed: np.ndarray, fits: MixtureFits
) -> MixtureFits:
    """`fits`, moved to the `packed` parameters."""
    theta, log_odds, cluster = np.split(packed, [likelihood.model_data.d, packed.shape[1] - 3], 1)
    mean, log_sd, slope = cluster.T
    mixture = fits.mixture._replace(log_odds=log_odds, mean=mean, sd=np.exp(log_sd), slope=slope)
    state = fits.state._replace(evaluation=likelihood.evaluate(theta))
    return evaluate_fits(context, state, mixture, may_remove=False)


def _compute_inverse_sds(context: Context, fits: MixtureFits) -> np.ndarray:
    """About the inverse sd of each packed parameter if the outliers were known; 0 if it is unused."""
    state, mixture, expectation = fits
    counts = np.exp(mixture.log_odds).clip(max=0.3) * context.weights.sum(-1, keepdims=True)
    root = np.sqrt(np.vecdot(expectation.cluster_probability, context.weights) + 1)
    root *= mixture.is_present[:, CLUSTER]
    return np.c_[
        1 / np.linalg.norm(state.factor, axis=2),
        np.sqrt(counts + 0.25) * mixture.is_present,
        np.c_[
            root / mixture.sd * ~mixture.is_wide, root, root / 2 * (mixture.region_covariate >= 0)
        ],
    ]


def compute_em_step(
    likelihood: Likelihood, context: Context, fits: MixtureFits
) -> tuple[np.ndarray, NewtonState]:
    """What one EM step adds to the packed parameters, and the state after it."""
    state, _, mixture = maximize_expectation(likelihood, context, fits)
    return _pack_parameters(state, mixture) - _pack_parameters(*fits[:2]), state


def _extrapolate_anderson(steps: np.ndarray, iterates: np.ndarray) -> np.ndarray:
    """From the first of `iterates` to their combination whose `steps` sum to the least.

    The axes are (fit, iteration, parameter), and the unit is the sd.
    """
    changes = steps[:, 1:] - steps[:, :1]
    gram = changes @ changes.mT
    gram += (1e-4 * gram + 1e-6) * np.eye(changes.shape[1])
    coefficients = np.linalg.solve(gram, -changes @ steps[:, 0, :, None])[..., 0]
    jump = np.vecmat(coefficients, iterates[:, 1:] - iterates[:, :1])
    # A jump that undoes the step heads for an unstable fixed point.
    jump[np.vecdot(jump + steps[:, 0], steps[:, 0]) < 0] *= -1
    return jump * (_MAX_EXTRAPOLATION / np.linalg.norm(jump, axis=1, keepdims=True)).clip(max=1)


@np.errstate(all="ignore")
def solve_fixed_point(
    likelihood: Likelihood,
    context: Context,
    fits: MixtureFits,
    offset: np.ndarray | float = 0,
) -> MixtureFits:
    """Each fit where its EM step equals `offset`. Its submodel stays as it is."""
    inverse_sds = _compute_inverse_sds(context, fits)
    offset, indices = np.broadcast_to(offset, inverse_sds.shape), np.arange(len(inverse_sds))
    history = np.zeros((2, len(indices), 0, inverse_sds.shape[1]))
    for iteration in range(_MAX_ITERATIONS):
        current, own, inverse_sd = (
            tree_take(fits, indices),
            context.take_resamples(indices),
            inverse_sds[indices],
        )
        step, state = compute_em_step(likelihood, own, current)
        step = np.nan_to_num(step - offset[indices]) * inverse_sd
        start = _pack_parameters(*current[:2])
        latest = np.array([step, start * inverse_sd + step])[:, :, None]
        history = np.concatenate([latest, history], 2)[:, :, :_HISTORY_LENGTH]
        move = step + _extrapolate_anderson(*history)
        packed = start + np.where(inverse_sd > 0, move / inverse_sd, 0)
        proposed = _unpack_parameters(likelihood, own, packed, current._replace(state=state))
        is_valid = np.isfinite(proposed.objective)
        fits = tree_set(fits, indices[is_valid], tree_take(proposed, is_valid))
        is_active = is_valid & ((np.linalg.norm(move, axis=1) > _TOLERANCE) | (iteration < 2))
        indices, history = indices[is_active], history[:, is_active]
        if not indices.size:
            break
    return fits
