"""Compiled forms of the supremum over the competitor."""
