"""Run a review's notebooks, each in a process of its own."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import nbformat
import psutil
from nbformat import NotebookNode

from ..core.errors import InputError
from ..core.watch import progress_bar
from .chapters import Chapter
from .credentials import hide_in_notebook
from .shell import run_cells

_MOST_AT_ONCE = 4
# The library imports these when it first needs them. Forked processes share them if they are imported before.
_SHARED_IMPORTS = (
    "matplotlib.pyplot",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "matplotlib.backends.backend_svg",
    "scipy.optimize",
)


def run_all(chapters: Sequence[Chapter], folder: Path, *, side_by_side: bool, fork: bool) -> None:
    """Replace each chapter's notebook with its executed copy. A failure or an interrupt ends all processes."""
    (folder / "notebooks").mkdir()
    at_once = min(os.cpu_count() or 1, _MOST_AT_ONCE) if side_by_side else 1
    with progress_bar(len(chapters), "Notebooks") as bar:
        _run_some([each for each in chapters if not each.timed], folder, at_once, fork, bar)
        _run_some([each for each in chapters if each.timed], folder, 1, fork, bar)


def _run_some(waiting: list[Chapter], folder: Path, at_once: int, fork: bool, bar: Any) -> None:
    running: dict[Any, _Worker] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                worker = _Worker(waiting.pop(0), folder, fork)
                running[worker.results] = worker
            for results in wait(list(running)):
                running[results].finish()
                del running[results]
                bar.update()
    finally:
        for worker in running.values():
            worker.kill()


class _Worker:
    """The process of one notebook. That of a user's own notebook, or of a timed one, is always a new interpreter."""

    def __init__(self, chapter: Chapter, folder: Path, fork: bool) -> None:
        self._chapter = chapter
        self._folder = folder
        forked = fork and not (chapter.own or chapter.timed)
        context = _forking() if forked else _spawning()
        self.results, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(chapter, str(folder), sender, os.getpid(), forked))
        self._process.start()
        sender.close()

    def finish(self) -> None:
        """Take the executed notebook and save it, or raise its error."""
        chapter = self._chapter
        try:
            result = self.results.recv()
        except EOFError:
            raise InputError(f"notebook {chapter.name}: its process died, perhaps for lack of memory") from None
        if isinstance(result, InputError):
            raise result
        self._process.join()
        chapter.notebook = nbformat.from_dict(result)
        hide_in_notebook(chapter.notebook)
        file = self._folder / "notebooks" / f"{chapter.name}.ipynb"
        file.write_text(nbformat.v4.writes(chapter.notebook), encoding="utf-8")

    def kill(self) -> None:
        """End the process, and all that it has started."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self._process.join()


def _forking() -> Any:
    for name in _SHARED_IMPORTS:
        import_module(name)
    gc.freeze()  # or each process would scan, and so copy, all that it shares
    return multiprocessing.get_context("fork")


def _spawning() -> Any:
    """Return a context that starts new interpreters. Unlike the standard library's, it does not rerun `__main__`."""
    from loky.backend import get_context

    return get_context("loky")


def _work(chapter: Chapter, folder: str, sender: Connection, parent: int, forked: bool) -> None:
    """Send the executed notebook, or its error. A user's own notebook runs in its folder, as in JupyterLab."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(psutil.Process(parent),), daemon=True).start()
    warnings.showwarning = _show_warning  # a command records its warnings, and a forked process would do so too
    if chapter.own:
        os.chdir(chapter.file.parent)
        sys.path.insert(0, os.getcwd())
    try:
        sender.send(_run_with_helpers(chapter, folder) if forked else run_cells(chapter, folder))
    except InputError as error:
        sender.send(error)


def _run_with_helpers(chapter: Chapter, folder: str) -> NotebookNode:
    """Return the executed notebook. What its cells do not wait for runs in forked processes beside them."""
    helpers = []

    def aside(task: Callable[[], None]) -> None:
        helpers.append(multiprocessing.get_context("fork").Process(target=task))
        helpers[-1].start()

    notebook = run_cells(chapter, folder, aside)
    for helper in helpers:
        helper.join()
    if any(helper.exitcode for helper in helpers):
        raise InputError(f"notebook {chapter.name}: its slide or trace could not be saved")
    return notebook


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    print(f"{category.__name__}: {message}", file=sys.stderr)


def _end_with(parent: psutil.Process) -> None:
    while parent.is_running():
        time.sleep(1)
    os._exit(1)
