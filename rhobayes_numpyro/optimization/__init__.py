"""Maximisation of a model's log-densities, driven from the host."""
