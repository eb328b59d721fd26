"""Figures as files or pixels."""

from __future__ import annotations

import html
import io
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..core.errors import InputError
from ..core.inputs import require_new, write_files
from ..core.render import NO_MATH
from ..core.table import IDENTITY
from .figures import chart_of, is_empty, points_of
from .theme import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


DPI = 200
_PAGE_DPI = 144
_PAD_INCHES = 0.1
_ENDINGS = ("png", "svg", "pdf", "csv")


def save_figure(ax: Axes, stem: str | os.PathLike[str], *, overwrite: bool = False) -> list[Path]:
    """Export a figure for a slide, with its data.

    Args:
        ax: What a plot function returned, or any matplotlib axes.
        stem: The path without an ending. Missing folders are made. In a folder, the figure takes its own name.
        overwrite: Replace files that are there already.

    Returns:
        The files written: .png, .svg and .pdf, and for our plots the plotted data as .csv.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> [file.name for file in sb.save_figure(sb.overview.plot_ttft(requests), "figures/tail")]
        ['tail.png', 'tail.svg', 'tail.pdf', 'tail.csv']
    """
    from matplotlib import rc_context

    with rc_context({"pdf.fonttype": 42}):  # TrueType keeps the text editable, but takes as long as all the rest
        return write_figure(ax, stem, overwrite=overwrite)


def save_figures(figures: Mapping[str, Axes], folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Export several figures into a folder. Nothing is replaced: a name that is taken gets a number.

    Args:
        figures: The axes by file name. A plot that the data gave no figure for is left out.
        folder: Where to write. It is made if it is missing.

    Returns:
        A row for each figure that was written, with its `folder`, `name` and `formats`.

    Example:
        >>> import servebench_lib as sb
        >>> tail = sb.overview.plot_ttft(sb.load_requests(sb.sample()))
        >>> sb.save_figures({"tail": tail}, "slides").to_numpy().tolist()
        [['slides', 'tail', 'png, svg, pdf, csv']]
    """
    place = Path(folder).expanduser()
    rows = []
    for name, ax in figures.items():
        if not is_empty(ax):
            files = save_figure(ax, claim_stem(place, name), overwrite=True)
            rows.append((str(place), files[0].stem, ", ".join(file.suffix[1:] for file in files)))
    return pd.DataFrame(rows, columns=["folder", "name", "formats"])


def claim_stem(folder: Path, name: str) -> Path:
    """Return `name`, or else `name-2` and so on, under which the folder has no figure.

    An empty PNG file reserves it, since a review's notebooks write side by side.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        stem = folder / (name if number == 1 else f"{name}-{number}")
        if not any(os.path.lexists(f"{stem}.{ending}") for ending in _ENDINGS):
            with suppress(FileExistsError):
                Path(f"{stem}.png").touch(exist_ok=False)
                break
    return stem


def write_figure(ax: Axes, stem: str | os.PathLike[str], *, overwrite: bool) -> list[Path]:
    chart = chart_of(ax)
    base = _base(ax, os.fspath(stem))
    paths = {ending: Path(f"{base}.{ending}") for ending in _ENDINGS}
    require_new(*paths.values(), overwrite=overwrite)
    buffers = {ending: io.BytesIO() for ending in ("png", "svg", "pdf")}
    with _laid_out(ax) as save:
        png_dpi = _PAGE_DPI if chart and chart.whole_page else DPI
        save(buffers["png"], format="png", dpi=png_dpi, pil_kwargs={"compress_level": 3})
        for ending in ("svg", "pdf"):
            save(buffers[ending], format=ending, dpi=DPI)
    contents = {paths[ending]: buffer.getvalue() for ending, buffer in buffers.items()}
    if chart and chart.data is not None:
        table = chart.data.map(_spreadsheet_text).rename(columns=_spreadsheet_text)
        contents[paths["csv"]] = table.to_csv(index=False).encode()
    write_files(contents)
    return list(contents)


def png(ax: Axes) -> bytes:
    """Return the figure's pixels. It is closed, so that a notebook does not show it a second time."""
    with _laid_out(ax) as save:
        buffer = io.BytesIO()
        save(buffer, format="png", dpi=100)
    close(ax)
    return buffer.getvalue()


def hover_layer(ax: Axes) -> str:
    """Return an SVG to lay over `png(ax)`, in which each point that is a request has a tooltip."""
    figure = ax.get_figure(root=True)
    points = points_of(ax)
    assert figure is not None
    box = figure.get_tightbbox().padded(_PAD_INCHES)
    across, up = (ax.transData.transform(points[["x", "y"]].to_numpy(float)) / figure.dpi).T
    spots = []
    for point, x, y in zip(points.to_dict("records"), across - box.x0, box.y1 - up, strict=True):
        words = [str(point[name]) for name in IDENTITY[:-1] if pd.notna(point.get(name))]
        words += [f"{point['start_s']:,.1f} s in"] if pd.notna(point.get("start_s")) else []
        if math.isfinite(x + y):
            spots.append(
                f'<circle cx="{x:.3f}" cy="{y:.3f}" r="0.06"><title>{html.escape(", ".join(words))}</title></circle>'
            )
    frame = f'viewBox="0 0 {box.width:.3f} {box.height:.3f}" width="100%" fill="transparent" class="{NO_MATH}"'
    return f'<svg {frame} style="display: block; position: relative">{"".join(spots)}</svg>' if spots else ""


def _base(ax: Axes, stem: str) -> Path:
    if not stem.strip():
        raise InputError("the figure needs a name, such as figures/budget")
    path = Path(os.path.expanduser(stem.strip()))
    chart = chart_of(ax)
    if path.is_dir() or stem.strip().endswith(("/", os.sep)):
        return path / (chart.name if chart else "figure")
    return path.with_suffix("") if path.suffix in (".png", ".svg", ".pdf") else path


@contextmanager
def _laid_out(ax: Axes) -> Iterator[Callable[..., None]]:
    """Gives a `savefig`. Laying a figure out takes longer than drawing it, so that is done once for all formats."""
    from matplotlib import rc_context

    figure = ax.get_figure(root=True)
    chart = chart_of(ax)
    assert figure is not None
    unmanaged: dict[Any, Any] = {
        "figure.constrained_layout.use": False,
        "figure.autolayout": False,
        "savefig.bbox": None,
    }
    with style(), rc_context(unmanaged):
        engine = figure.get_layout_engine()
        if engine:
            engine.execute(figure)
        figure.set_layout_engine(None)
        try:
            box = None if chart and chart.whole_page else figure.get_tightbbox().padded(_PAD_INCHES)
            yield partial(figure.savefig, bbox_inches=box)
        finally:
            figure.set_layout_engine(engine)


def _spreadsheet_text(value: Any) -> Any:
    """Return the value with an apostrophe before any text that a spreadsheet would run as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def close(ax: Axes) -> None:
    import matplotlib.pyplot as plt

    plt.close(ax.get_figure(root=True))
