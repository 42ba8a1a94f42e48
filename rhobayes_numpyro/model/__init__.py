"""From a NumPyro model to a prior, transforms and pointwise densities; every check of input."""
