"""Run notebooks into a report. This is the only part of the library that loads Jupyter.

It does so on first use, since each notebook's kernel imports `kernel` from here.
"""

from typing import TYPE_CHECKING, Any

from ..core import lazy

if TYPE_CHECKING:
    from .writing import write_review

__all__ = ["write_review"]


def __getattr__(name: str) -> Any:
    return lazy.attribute(__name__, {"writing": __all__}, name)
