"""Progress reports."""

from collections.abc import Callable

from tqdm import tqdm

type Progress = Callable[[int], object]  # takes the number of draws that were just made


def ignore_progress(count: int) -> None:
    """A progress callback that shows nothing."""


def make_progress_bar(description: str, shown: bool) -> tqdm:
    """A bar that appears once the work has taken a second."""
    return tqdm(
        desc=description, unit=" draws", disable=not shown, delay=1.0, miniters=0, leave=False
    )
