"""The folder in which a review is drafted."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_NAME = re.compile(r"\.servebench-(?:(?P<pid>\d+)-)?\w{8}")
_CONTENTS = {
    "figures",
    "notebooks",
    "report.html",
    "findings.md",
    "manifest.json",
    "trace.json",
    "candidate-trace.json",
}


@contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """On the same file system as `target`. Drafts that killed reviews left there are removed first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for old in (*target.glob(".servebench-*"), *target.parent.glob(".servebench-*")):
        name = _NAME.fullmatch(old.name)
        abandoned = name and not (name["pid"] and _is_running(int(name["pid"])))
        if abandoned and old.is_dir() and {file.name for file in old.iterdir()} <= _CONTENTS:
            shutil.rmtree(old, ignore_errors=True)
    place = target if target.exists() else target.parent
    with tempfile.TemporaryDirectory(prefix=f".servebench-{os.getpid()}-", dir=place) as folder:
        yield Path(folder)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, OverflowError):
        return False
