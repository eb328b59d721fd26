"""Progress of long measurements."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(total: float, description: str, enabled: bool = True) -> tqdm[Any]:
    """Progress as text on stderr, which works alike in a terminal, JupyterLab and a report."""
    from tqdm import tqdm

    shape = "{desc}: {percentage:3.0f}%|{bar:25}| {elapsed}<{remaining}{postfix}"
    return tqdm(total=total, desc=description, disable=not enabled, bar_format=shape, mininterval=0.5)
