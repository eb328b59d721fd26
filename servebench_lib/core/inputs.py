"""The files that this process has read as input. Nothing that the library writes may take the place of one."""

import os
from contextlib import suppress
from pathlib import Path

from .errors import ExistsError, InputError, Option

_read: set[Path] = set()


def note_inputs(*paths: str | os.PathLike[str]) -> None:
    _read.update(Path(path).expanduser().absolute() for path in paths)


def require_no_input(*paths: Path) -> None:
    """Under any name: a link, or another case of the same letters."""
    for path in filter(Path.exists, paths):
        for read in tuple(_read):
            with suppress(OSError):
                if path.samefile(read):
                    raise InputError(f"{path}: is an input, and is never replaced; write somewhere else")


def require_new(*paths: Path, overwrite: bool) -> None:
    """Call it before writing any of these."""
    require_no_input(*paths)
    for path in paths:
        if path.exists() and not overwrite:
            error = ExistsError(f"{path}: exists already; choose another name, or set {Option.OVERWRITE}")
            error.path = path
            raise error
