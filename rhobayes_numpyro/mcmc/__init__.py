"""Markov chains on a target, in the coordinates of an approximation."""
