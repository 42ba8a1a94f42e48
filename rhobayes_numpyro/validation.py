"""Checks of arguments and of memory, which raise `ModelError`."""

import functools
import math
from numbers import Integral, Real
from pathlib import Path

import psutil

from .errors import ModelError


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{name} must be a positive, finite number; got {value!r}.")


def check_count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ModelError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    if int(value) > maximum:
        raise ModelError(f"{name} must be at most {maximum:,}; got {value!r}. Ask for fewer.")


def check_choice(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(f"{name} must be one of {choices}; got {value!r}.")


_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def get_memory_limit() -> int:
    """The machine's memory in bytes, or the lowest limit of the process's Linux control groups."""
    limits = [psutil.virtual_memory().total]
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)  # version 2 names no controllers
        own = Path(path.lstrip("/"))
        for directory in (own, *own.parents):
            for name in ("memory.max", "memory.limit_in_bytes"):
                file = _CGROUP_ROOT / controllers / directory / name
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)


def require_memory(byte_count: float, description: str, remedy: str) -> None:
    """Refuse a request for `byte_count` bytes that this process cannot hold."""
    total = get_memory_limit()
    if byte_count > total / 2:
        raise ModelError(
            f"{description} would need about {byte_count / 1e9:.1f} GB, more than half of the "
            f"{total / 1e9:.1f} GB that this process may use. {remedy}"
        )


def check_draw_memory(
    chain_count: int, draw_count: int, dimension: int, argument_name: str
) -> None:
    """Refuse chains whose draws, which `argument_name` sets, would not fit in memory."""
    require_memory(
        56.0 * chain_count * draw_count * (dimension + 3),
        f"{chain_count} chains of {draw_count} draws of {dimension} parameters",
        f"Ask for fewer draws, with {argument_name} or num_chains.",
    )
