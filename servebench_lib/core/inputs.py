"""The files that this process has read as input. Nothing that the library writes may take the place of one."""

import os
from collections.abc import Mapping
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


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all of these files or none, so that a full disk leaves the files that they replace as they were."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in contents}
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                drafts[path].write_bytes(content)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in filter(Path.exists, drafts.values()):
            draft.unlink()
