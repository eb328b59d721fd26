"""The first screen: what to do, one figure, what would help and how sure that is, as text, a page and a slide."""

from .slide import plot_slide, show
from .wording import summarise

__all__ = ["plot_slide", "show", "summarise"]
