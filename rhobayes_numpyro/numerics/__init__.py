"""Compilation, array helpers, Gaussian approximations and solvers."""
