"""What a review sets up inside the kernel that runs a notebook."""

import base64
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..pipeline.budget import Budget
from ..pipeline.trace import save_trace
from ..present.figures import chart_of
from ..present.output import DPI, FIGURE_TYPE, ShownFigure, close, write_figure
from ..summary import plot_slide
from ..summary.answer import Summary


def export_figures(shell: Any, folder: str, prefix: str, slide: str) -> None:
    """Have this IPython shell save each figure that `show` displays, and a summary's slide and trace."""
    figures = Path(folder, "figures")
    figures.mkdir(exist_ok=True)

    def free_stem(name: str) -> Path:
        for stem in itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2))):
            with suppress(FileExistsError):  # other kernels write here too
                (figures / f"{stem}.png").touch(exist_ok=False)
                break
        return figures / stem

    def export(shown: ShownFigure) -> Any:
        if isinstance(shown.summary, Summary):
            export_summary(shown.summary)
        chart = chart_of(shown.ax)
        if chart and chart.data is None:
            return shown._repr_mimebundle_()
        files = write_figure(shown.ax, free_stem(prefix + (chart.name if chart else "figure")), overwrite=True)
        close(shown.ax)
        pixels = files[0].read_bytes()
        forms = {
            "text/plain": chart.title if chart else "Figure",
            FIGURE_TYPE: {"files": [f"figures/{file.name}" for file in files]},
        }
        width = int.from_bytes(pixels[16:20]) * 100 // DPI  # from the PNG's header
        return forms | {"image/png": base64.b64encode(pixels).decode()}, {"image/png": {"width": width}}

    def export_summary(summary: Summary) -> None:
        write_figure(ax := plot_slide(summary), free_stem(slide), overwrite=True)
        close(ax)
        if isinstance(summary.subject, Budget):
            save_trace(summary.subject, Path(folder, f"{prefix}trace.json"), overwrite=True)

    shell.display_formatter.mimebundle_formatter.for_type(ShownFigure, export)
