"""The first screen: a verdict, one figure, what would help and how sure that is, in at most 150 words."""

from .plots import plot_slide, show
from .result import Summary
from .wording import summarise

__all__ = ["Summary", "plot_slide", "show", "summarise"]
