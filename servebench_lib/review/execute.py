"""Run a review's notebooks, each in a process of its own, and save the executed copies."""

import os
from collections.abc import Sequence
from pathlib import Path

import nbformat

from ..core.watch import progress_bar
from .chapters import Chapter
from .credentials import hide_in_notebook

_MOST_AT_ONCE = 4


def run_all(chapters: Sequence[Chapter], folder: Path, *, side_by_side: bool, fork: bool) -> None:
    """Replace each chapter's notebook with its executed copy. A failure or an interrupt ends all processes.

    A user's own notebook needs all that a Jupyter kernel does, and a timed one the machine to itself.
    """
    (folder / "notebooks").mkdir()
    at_once = min(os.cpu_count() or 1, _MOST_AT_ONCE) if side_by_side else 1
    untimed = [chapter for chapter in chapters if not chapter.timed]
    timed = [chapter for chapter in chapters if chapter.timed]
    with progress_bar(len(chapters), "Notebooks") as bar:

        def save(chapter: Chapter) -> None:
            hide_in_notebook(chapter.notebook)
            file = folder / "notebooks" / f"{chapter.name}.ipynb"
            file.write_text(nbformat.v4.writes(chapter.notebook), encoding="utf-8")
            bar.update()

        if fork and not any(chapter.own for chapter in untimed):
            from .forks import run_forked

            run_forked(untimed, folder, at_once, save)
            untimed = []
        if untimed or timed:
            from .kernels import run_in_kernels

            run_in_kernels(untimed, folder, at_once, save)
            run_in_kernels(timed, folder, 1, save)
