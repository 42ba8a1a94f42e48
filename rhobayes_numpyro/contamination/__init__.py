"""The contamination model, whose fit gives the automatic floor; docs/method.md states it."""
