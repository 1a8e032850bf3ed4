"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_LINE_SECONDS = 10.0


class FrameProgress:
    """With no total of frames, as under --fps, the time left is judged by the clips."""

    def __init__(self, frames: int | None, clips: int, shown: bool, unit: str = "frames") -> None:
        self._unit = unit
        self._total_frames, self._total_clips, self._shown = frames, clips, shown
        self._started = self._printed = time.monotonic()
        self._frames = self._clips = 0
        self._of_ended_tasks = (0, 0)
        self._bar: Progress | None = None

    def __enter__(self) -> "FrameProgress":
        if self._shown and sys.stderr.isatty():
            from rich import console, progress

            columns = progress.BarColumn(), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, refresh_per_second=2
            )
            self._task = self._bar.add_task("starting", total=1)
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def task_ended(self, frames: int, clips: int) -> None:
        """A task's whole counts, which take the place of whatever it reported while it ran."""
        self._of_ended_tasks = self._of_ended_tasks[0] + frames, self._of_ended_tasks[1] + clips
        self._frames, self._clips = self._of_ended_tasks
        self.advance(0, 0)

    def advance(self, frames: int, clips: int) -> None:
        self._frames, self._clips, now = self._frames + frames, self._clips + clips, time.monotonic()
        if not self._shown or self._frames <= 0 or now - self._printed < (0.5 if self._bar else _LINE_SECONDS):
            return
        seconds, self._printed = now - self._started, now
        if self._total_frames:
            share, line = self._frames / self._total_frames, f"{self._frames:,}/{self._total_frames:,} {self._unit}"
        else:
            share = self._clips / self._total_clips
            line = f"{self._clips:,}/{self._total_clips:,} clips, {self._frames:,} {self._unit}"
        line += f", {self._frames / seconds:,.1f} {self._unit}/s"
        line += f", {timedelta(seconds=round(max(0, seconds / share - seconds)))} left" if share else ""
        if self._bar:
            self._bar.update(self._task, completed=share, description=line)
        else:
            print(line, file=sys.stderr, flush=True)
