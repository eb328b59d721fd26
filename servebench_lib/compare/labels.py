"""Short names that tell runs apart."""

import os
import re
from collections.abc import Sequence

from ..core.errors import InputError


def run_labels(paths: Sequence[str], given: Sequence[str] | None = None) -> list[str]:
    """The `given` ones, or else each path without the words that all share at their start and at their end."""
    if given is not None:
        if isinstance(given, str) or len(given) != len(paths):
            raise InputError(f"labels={given!r}: expected one for each of the {len(paths)} runs")
        return list(map(str, given))
    if not paths:
        return []
    words = [re.findall(r"[/_.]*[^/_.]+(?:\.\d+(?![^/_.]))?", os.path.abspath(path)) for path in paths]
    if len(set(map(tuple, words))) == 1:
        name = os.path.basename(os.path.abspath(paths[0]))
        return [f"{name} ({number})" for number in range(1, len(paths) + 1)] if paths[1:] else [name]
    for end in (-1, 0):
        while all(len(each) > 1 for each in words) and len({each[end] for each in words}) == 1:
            words = [each[:-1] if end else each[1:] for each in words]
    return ["".join(each).lstrip("/_.") for each in words]
