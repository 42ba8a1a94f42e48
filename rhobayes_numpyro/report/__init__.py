"""Comparisons, tables and figures of fits."""
