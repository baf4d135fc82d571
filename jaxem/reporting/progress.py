"""A progress bar that keeps to itself."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm.auto import tqdm

PATIENCE = 3.0
"""Seconds before a bar appears by default."""


@contextmanager
def progress(wanted: bool | None, **options: Any) -> Iterator[Callable[..., None]]:
    """Gives a function to call with the amount newly done, and one that makes a note if need be.

    By default the bar appears after a wait, and only in a terminal or a notebook.
    """
    due = time.monotonic() + (0 if wanted else PATIENCE)
    done, bar = 0, None

    def update(amount: int, note: Callable[[], str] = str) -> None:
        nonlocal done, bar
        if bar is None and wanted is not False and time.monotonic() >= due:
            sys.stdout.flush()
            if sys.stderr.isatty():  # the caller may be in the middle of a line
                print(file=sys.stderr)
            hidden = False if wanted else None
            bar = stack.enter_context(
                tqdm(initial=done, disable=hidden, leave=bool(wanted), **options)
            )
        done += amount
        if bar is not None:
            bar.set_postfix_str(note(), refresh=False)
            bar.update(amount)

    with ExitStack() as stack:
        yield update
