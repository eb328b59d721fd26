"""The colours, font and size of every figure, and the one setting that changes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.errors import InputError, require_positive

if TYPE_CHECKING:
    from matplotlib.artist import Artist

# Okabe and Ito's colour-blind-safe palette, with some of Tol's.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
SKY = "#56B4E9"
PINK = "#CC79A7"
INK = "#222222"
GREY = "#8C8C8C"
INDIGO = "#332288"
OLIVE = "#999933"
WINE = "#882255"
PALE = "#D0D0D0"
FOOTNOTE = "#555555"
PALETTE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INK, GREY, INDIGO, OLIVE)
PART_COLOURS = {
    "queue": GREY,
    "prefill_wait": SKY,
    "prefill": BLUE,
    "slot_wait": INDIGO,
    "memory_wait": PINK,
    "link_wait": ORANGE,
    "copy": RED,
    "worker_wait": GREEN,
    "unexplained": PALE,
}
PHASE_COLOURS = {"queue": GREY, "prefill": BLUE, "kv": WINE, "decode": OLIVE, "e2e": INK, "unsplit": PALE}
TPOT_COLOURS = {
    "alone": OLIVE,
    "batch": WINE,
    "prefill": SKY,
    "anomaly": ORANGE,
    "preempted": PINK,
    "unexplained": PALE,
}
INCHES = (10, 5.8)  # for which the sizes below are meant
_BY_NAME = PHASE_COLOURS | PART_COLOURS | {"text": INK}
_IN_TURN = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INDIGO, OLIVE, WINE)
_TEXT_COLOURS = ("text.color", "axes.labelcolor", "xtick.color", "ytick.color")
_OF_LINES_AND_TEXT = ("markerfacecolor", "markeredgecolor", "color")
_STYLE: dict[Any, Any] = {
    "figure.constrained_layout.use": True,
    "axes.titlesize": "large",
    "axes.titleweight": "bold",
    "axes.titlepad": 10,
    "axes.titley": 1.0,  # or every drawing measures the axes again to place it
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#E4E4E4",
    "legend.frameon": True,  # or a legend's marker passes for a point
    "legend.edgecolor": PALE,
    "lines.linewidth": 2.2,
    "svg.fonttype": "none",  # text stays text
    "text.hinting": "no_hinting",  # which takes time, and does nothing for large type
    "text.parse_math": False,  # a "$" in a worker's name is a dollar sign
    "text.usetex": False,
}


@dataclass
class Theme:
    colours: dict[str, Any] = field(default_factory=dict)  # each in place of one of ours
    font: str = "DejaVu Sans"
    font_size: float = 13
    size: tuple[float, float] | None = None


current = Theme()


def set_theme(
    *,
    colours: Sequence[str] | Mapping[str, str] = (),
    font: str = Theme.font,
    font_size: float = Theme.font_size,
    size: Sequence[float] | None = None,
) -> None:
    """Restyle all of this library's figures from now on. matplotlib's own settings stay as they are.

    Args:
        colours: A palette, or colours by name: a part such as "link_wait", a phase such as "kv", or "text".
        font: The name of an installed font.
        font_size: In points, on a figure of the usual size. Text shrinks with a smaller one.
        size: The width and height in inches. By default, each figure is as high as it needs.

    Returns:
        Nothing. With no arguments, it restores the usual style.

    Example:
        >>> import servebench_lib as sb
        >>> sb.set_theme(colours={"link_wait": "teal"}, font="DejaVu Serif", size=(6, 3.4))
        >>> sb.set_theme()
    """
    from matplotlib import colors, font_manager

    colours = [colours] if isinstance(colours, str) else colours
    named = colours if isinstance(colours, Mapping) else {}
    unknown = set(named) - set(_BY_NAME)
    if unknown:
        raise InputError(f"colours: nothing is called {', '.join(map(str, unknown))}; there are {', '.join(_BY_NAME)}")
    chosen = {_BY_NAME[name]: colour for name, colour in named.items()} or dict(zip(_IN_TURN, colours, strict=False))
    wrong = [colour for colour in chosen.values() if not colors.is_color_like(colour)]
    if wrong:
        raise InputError(f"colours: {wrong[0]!r} is no colour")
    try:
        font_manager.findfont(font_manager.FontProperties(family=[font]), fallback_to_default=False)
    except ValueError:
        raise InputError(f"font={font!r}: is not installed") from None
    if size is not None and np.shape(size) != (2,):
        raise InputError(f"size={size!r}: expected a width and a height in inches")
    inches = (size[0], size[1]) if size is not None else None
    require_positive(font_size=font_size, **dict(zip(("width", "height"), inches or (), strict=False)))
    vars(current).update(colours=chosen, font=font, font_size=font_size, size=inches)


def style() -> AbstractContextManager[None]:
    import matplotlib.pyplot as plt

    # A notebook's backend turns interactive mode on as it starts, which the end of a style's context would undo.
    plt.draw_if_interactive()  # type: ignore[no-untyped-call]
    fonts: dict[Any, Any] = {
        "font.family": list(dict.fromkeys([current.font, Theme.font])),
        "font.size": current.font_size,
    }
    text: dict[Any, Any] = dict.fromkeys(_TEXT_COLOURS, text_colour())
    size: dict[Any, Any] = {"figure.figsize": current.size or INCHES}
    return plt.style.context(["seaborn-v0_8-whitegrid", _STYLE, fonts, text, size])


def text_colour(usual: str = INK) -> Any:
    """Return the theme's colour for text, or else the usual one."""
    return current.colours.get(INK, usual)


def text_on(background: str) -> str:
    from matplotlib import colors

    brightness = np.dot(colors.to_rgb(current.colours.get(background, background)), (0.3, 0.59, 0.11))
    return "white" if brightness < 0.52 else INK


def recolour(artists: Iterable[Artist]) -> None:
    """Put the theme's colours in place of ours, so that no plot has to know of themes."""
    from matplotlib import colors

    if not current.colours:
        return
    for artist in artists:
        aspects = ("facecolor", "edgecolor") if hasattr(artist, "get_facecolor") else _OF_LINES_AND_TEXT
        for aspect in (each for each in aspects if hasattr(artist, f"get_{each}")):
            old = colors.to_rgba_array(getattr(artist, f"get_{aspect}")())
            names = [colors.to_hex(rgba).upper() for rgba in old]
            if current.colours.keys() & set(names):
                new = colors.to_rgba_array([current.colours.get(name, name) for name in names], old[:, 3])
                artist.set(**{aspect: new if len(new) > 1 else tuple(new[0])})
