"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_SECONDS = 10.0


@contextmanager
def frame_progress(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of frames done."""
    started = printed = time.monotonic()
    done, on_terminal = 0, shown and sys.stderr.isatty()
    columns = BarColumn(), TextColumn("{task.description}")
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not on_terminal, refresh_per_second=2
    )
    task = bar.add_task(f"0/{total:,} frames", total=total)

    def advance(frames: int) -> None:
        nonlocal done, printed
        done, now = done + frames, time.monotonic()
        if shown and done > 0 and now - printed >= (0.5 if on_terminal else _LINE_SECONDS):
            rate, printed = done / (now - started), now
            left = timedelta(seconds=round(max(0, total - done) / rate))
            line = f"{done:,}/{total:,} frames, {rate:,.1f} frames/s, {left} left"
            if on_terminal:
                bar.update(task, completed=done, description=line)
            else:
                print(line, file=sys.stderr, flush=True)

    if on_terminal:
        with bar:
            yield advance
    else:
        yield advance
