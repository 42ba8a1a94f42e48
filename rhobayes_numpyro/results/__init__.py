"""The stored format of a fit, and predictions from it."""
