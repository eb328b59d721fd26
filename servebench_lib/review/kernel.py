"""What a review sets up inside the kernel that runs a notebook."""

import itertools
from pathlib import Path
from typing import Any

from ..present.display import ShownFigure
from ..present.figures import chart_of, save_figure


def export_figures(shell: Any, folder: str) -> None:
    """Have this IPython shell save each figure that `show` displays, under a name that is still free."""

    def export(shown: ShownFigure) -> Any:
        if (chart := chart_of(shown.ax)) and chart.data is not None:
            names = itertools.chain([chart.name], (f"{chart.name}-{n}" for n in itertools.count(2)))
            save_figure(
                shown.ax, Path(folder, next(name for name in names if not Path(folder, f"{name}.png").exists()))
            )
        return shown._repr_mimebundle_()

    shell.display_formatter.mimebundle_formatter.for_type(ShownFigure, export)
