"""Run notebooks into a report. This is the only part of the library that loads Jupyter."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .writing import write_review as write_review
else:
    __all__, __getattr__, __dir__ = exports(__name__)
