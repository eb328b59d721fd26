"""Watching a long measurement: its progress, and how late its event loop runs."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Self, TextIO, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")


def progress_bar(total: float, description: str, enabled: bool = True) -> tqdm[Any]:
    """Progress as text, which works alike in a terminal, JupyterLab and a report."""
    from tqdm import tqdm

    shape = "{desc}: {percentage:3.0f}%|{bar:25}| {elapsed}<{remaining}{postfix}"
    return tqdm(
        total=total,
        desc=description,
        disable=not enabled,
        bar_format=shape,
        mininterval=0.5,
        file=_screen(),
        position=0,
    )


class Tasks:
    """Runs batches of tasks, on an executor if there is one, and counts them, since their total is unknown."""

    def __init__(self, description: str, executor: Executor | None, progress: bool) -> None:
        from tqdm import tqdm

        self._map = executor.map if executor else map
        shape = "{desc}: {n} done in {elapsed}"
        self._bar = tqdm(
            desc=description, disable=not progress, bar_format=shape, mininterval=0.5, file=_screen(), position=0
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def map(self, task: Callable[[Any], T], cases: Iterable[Any]) -> list[T]:
        results = []
        for result in self._map(task, cases):
            results.append(result)
            self._bar.update()
        return results


def _screen() -> TextIO:
    """Jupyter shows stderr in a red box. Elsewhere, stdout is for results."""
    return sys.stdout if "ipykernel" in type(sys.stdout).__module__ else sys.stderr


class LoopWatch:
    """A timer that ticks on the running loop until stopped, and notes how late each tick is."""

    def __init__(self, interval_s: float) -> None:
        self.lags_s: list[float] = []
        self._loop = asyncio.get_running_loop()
        self._interval_s = interval_s
        self._arm()

    def stop(self) -> list[float]:
        """All the lags, with that of a tick which is overdue right now."""
        self._timer.cancel()
        return [*self.lags_s, max(0.0, self._loop.time() - self._due)]

    def _arm(self) -> None:
        self._due = self._loop.time() + self._interval_s
        self._timer = self._loop.call_at(self._due, self._tick)

    def _tick(self) -> None:
        self.lags_s.append(max(0.0, self._loop.time() - self._due))
        self._arm()
