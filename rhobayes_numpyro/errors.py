"""What users catch."""

import contextlib
import os
import warnings

import jax
import numpyro


class ModelError(ValueError):
    """The model, the data or the settings cannot be fitted. The message gives the remedy."""


class RhoWarning(UserWarning):
    """The fit finished, but something about it needs the analyst's attention."""


_LIBRARY_PREFIXES = (
    *(os.path.dirname(path) + os.sep for path in (__file__, jax.__file__, numpyro.__file__)),
    contextlib.__file__.removesuffix(".py"),  # a prefix must be shorter than the file's name
)


def emit_warnings(messages: list[str]) -> None:
    """Warn at the user's own line, however deep the call."""
    for message in messages:
        warnings.warn(message, RhoWarning, skip_file_prefixes=_LIBRARY_PREFIXES)
