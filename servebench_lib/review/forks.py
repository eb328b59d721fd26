"""Run the bundled notebooks in forked processes, which share this one's imports and so start at once."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import nbformat
import psutil
from nbformat import NotebookNode

from ..core.errors import InputError
from .chapters import Chapter
from .shell import run_cells

# The library imports these only when it first needs them, which each process would then do for itself.
_SHARED_IMPORTS = (
    "matplotlib.pyplot",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "matplotlib.backends.backend_svg",
    "scipy.optimize",
)


class _Fork:
    """A forked process that computes one value, or raises an `InputError`. It ends when this process does."""

    def __init__(self, task: Callable[[], Any], chapter: Chapter) -> None:
        context = multiprocessing.get_context("fork")
        self.chapter = chapter
        self.results, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_send_result, args=(task, sender))
        self._process.start()
        sender.close()

    def result(self) -> Any:
        try:
            result = self.results.recv()
        except EOFError:
            raise self.chapter.died() from None
        finally:
            self.kill()
        if isinstance(result, InputError):
            raise result
        return result

    def kill(self) -> None:
        """End the process, and those that it has started."""
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.join()


def run_forked(chapters: Sequence[Chapter], folder: Path, at_once: int, done: Callable[[Chapter], None]) -> None:
    """Execute each chapter's notebook and call `done`. The first failure, or an interrupt, ends all processes."""
    for name in _SHARED_IMPORTS if chapters else ():
        import_module(name)
    gc.freeze()  # or each process would scan, and so copy, all that it shares
    waiting = list(chapters)
    running: dict[Any, _Fork] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                chapter = waiting.pop(0)
                fork = _Fork(partial(_executed, chapter, folder), chapter)
                running[fork.results] = fork
            for fork in map(running.pop, wait(list(running))):
                fork.chapter.notebook = nbformat.from_dict(fork.result())
                done(fork.chapter)
    finally:
        for fork in running.values():
            fork.kill()


def _executed(chapter: Chapter, folder: Path) -> NotebookNode:
    """Return the executed notebook. What its cells do not wait for runs in further processes beside them."""
    helpers: list[_Fork] = []
    notebook = run_cells(chapter, str(folder), lambda task: helpers.append(_Fork(task, chapter)))
    for helper in helpers:
        helper.result()
    return notebook


def _send_result(task: Callable[[], Any], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends this process
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.showwarning = _show_warning  # the command records its warnings, and this process would do so too
    try:
        sender.send(task())
    except InputError as error:
        sender.send(error)
    except Exception as error:
        sender.send(InputError(f"{type(error).__name__}: {error}"))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    print(f"{category.__name__}: {message}", file=sys.stderr)
