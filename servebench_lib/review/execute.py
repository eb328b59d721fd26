"""Running a review's notebooks with papermill, in this Python."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from ..core.errors import InputError
from ..core.watch import progress_bar
from .chapters import Chapter
from .credentials import hide_in_notebook


def run_all(chapters: Sequence[Chapter], folder: Path, *, side_by_side: bool) -> None:
    """Each chapter's notebook becomes its executed copy. The first failure, or an interrupt, ends all kernels."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    (folder / "notebooks").mkdir()
    kernels: list[Any] = []

    class OwnKernel(AsyncKernelManager):
        """A user's "python3" kernel may be another environment, so installed kernels are ignored."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
            kernels.append(self)

    with progress_bar(len(chapters), "Notebooks") as bar:
        for timed in (False, True):
            workers = min(os.cpu_count() or 1, 4) if side_by_side and not timed else 1
            with ThreadPoolExecutor(workers) as pool:
                try:
                    running = [pool.submit(_run, each, folder, OwnKernel) for each in chapters if each.timed == timed]
                    for done in as_completed(running):
                        done.result()
                        bar.update()
                except BaseException:
                    pool.shutdown(wait=False, cancel_futures=True)
                    for process in filter(None, (getattr(kernel.provisioner, "process", None) for kernel in kernels)):
                        process.kill()
                    raise


def _run(chapter: Chapter, folder: Path, kernel: type[AsyncKernelManager]) -> None:
    """Run all cells but those tagged lab-only. A user's own notebook runs in its folder, as in JupyterLab."""
    places = str(folder), chapter.prefix, chapter.slide
    export = f"__import__('{__package__}.kernel', fromlist=['*']).export_figures(get_ipython(), *{places!r})"
    try:
        chapter.notebook = papermill.execute_notebook(
            chapter.notebook,
            None,
            parameters=chapter.parameters,
            kernel_name="python3",
            language="python",
            kernel_manager_class=kernel,
            progress_bar=False,
            extra_arguments=["--log-level=ERROR", f"--IPKernelApp.exec_lines={export}"],
            shutdown_kernel="graceful" if chapter.own else "immediate",
            skip_cells_with_tag="lab-only",
            resources={"metadata": {"path": str(chapter.file.parent) if chapter.own else ""}},
        )
    except papermill.PapermillExecutionError as error:
        kind = "" if error.ename == InputError.__name__ else f"{error.ename}: "
        raise InputError(f"notebook {chapter.name}, cell {error.cell_index + 1}: {kind}{error.evalue}") from error
    except DeadKernelError as error:
        raise InputError(f"notebook {chapter.name}: its kernel died, perhaps for lack of memory") from error
    chapter.notebook.metadata.papermill.input_path = chapter.file.name
    hide_in_notebook(chapter.notebook)
    nbformat.write(chapter.notebook, folder / "notebooks" / f"{chapter.name}.ipynb")
