"""Robust posteriors for unchanged NumPyro models: the ρ-posterior of Baraud and Birgé."""

from . import plots
from .errors import ModelError, RhoWarning
from .hellinger.bounds import bounds
from .hellinger.distances import affinity, hellinger, kl
from .hellinger.geometry import Geometry
from .inference.finite import exact
from .inference.functions import estimate, potential, statistic
from .inference.kernels import RhoNUTS, RhoSlice
from .inference.sample import sample
from .inference.select import select
from .inference.variational import variational
from .model.flag import robust
from .report.compare import compare
from .report.outliers import outliers
from .report.scores import held_out
from .report.sensitivity import sensitivity
from .results.prediction import predict
from .settings import Grid, Rho, SoftMax
from .version import __version__

__all__ = [
    "Geometry",
    "Grid",
    "ModelError",
    "Rho",
    "RhoNUTS",
    "RhoSlice",
    "RhoWarning",
    "SoftMax",
    "__version__",
    "affinity",
    "bounds",
    "compare",
    "estimate",
    "exact",
    "held_out",
    "hellinger",
    "kl",
    "outliers",
    "plots",
    "potential",
    "predict",
    "robust",
    "sample",
    "select",
    "sensitivity",
    "statistic",
    "variational",
]
