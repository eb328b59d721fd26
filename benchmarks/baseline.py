"""The released commit as a baseline: its code, taken from git and run in a process of its own."""

import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

COMMIT = "a6b7971"
CHILD = """
import pickle, sys, servebench_lib as sb
pickle.dump([{expression} for item in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


@contextmanager
def released_checkout() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "released.zip")
        subprocess.run(["git", "archive", "-o", archive, COMMIT], cwd=Path(__file__).parents[1], check=True)
        shutil.unpack_archive(archive, folder)
        yield Path(folder)


def released_map(expression: str, items: Sequence[Any]) -> list[Any]:
    """The value of `expression` for each `item`, with `sb` as it was released."""
    with released_checkout() as folder:
        command = [sys.executable, "-c", CHILD.format(expression=expression)]
        return pickle.loads(subprocess.check_output(command, input=pickle.dumps(items), cwd=folder))
