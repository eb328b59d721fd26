"""The answer that opens a review: its headline, one figure, its tables and its caveats."""

from .answer import summarise
from .slide import plot_slide, show

__all__ = ["plot_slide", "show", "summarise"]
