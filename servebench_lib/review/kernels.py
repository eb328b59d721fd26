"""Run notebooks with papermill, in Jupyter kernels of this Python."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from .chapters import Chapter


def run_in_kernels(chapters: Sequence[Chapter], folder: Path, at_once: int, done: Callable[[Chapter], None]) -> None:
    """Execute each chapter's notebook and call `done`. The first failure, or an interrupt, ends all kernels."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    kernels: list[Any] = []

    class OwnKernel(AsyncKernelManager):
        """A user's "python3" kernel may be another environment, so installed kernels are ignored."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
            kernels.append(self)

    with ThreadPoolExecutor(at_once) as pool:
        try:
            for running in as_completed([pool.submit(_run, each, folder, OwnKernel) for each in chapters]):
                done(running.result())
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in filter(None, (getattr(kernel.provisioner, "process", None) for kernel in kernels)):
                process.kill()
            raise


def _run(chapter: Chapter, folder: Path, kernel: type[AsyncKernelManager]) -> Chapter:
    """Run all cells but those tagged lab-only. A user's own notebook runs in its folder, as in JupyterLab."""
    places = str(folder), chapter.prefix, chapter.slide
    export = f"__import__('{__package__}.exports', fromlist=['*']).export_figures(get_ipython(), *{places!r})"
    try:
        chapter.notebook = papermill.execute_notebook(
            chapter.notebook,
            None,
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
        raise chapter.failed(error.cell_index + 1, error.ename, error.evalue) from error
    except DeadKernelError as error:
        raise chapter.died() from error
    return chapter
