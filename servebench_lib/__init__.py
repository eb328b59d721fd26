"""servebench: from a serving run's records to findings and figures.

Data flows one way: file, table, result, words and figures, report. `docs/api.md` lists the public names, each of which
is imported on first use.
"""

from typing import TYPE_CHECKING

from .core.lazy import exports

if TYPE_CHECKING:
    from . import (
        balance as balance,
        capacity as capacity,
        compare as compare,
        explore as explore,
        kv as kv,
        load as load,
        overview as overview,
        pipeline as pipeline,
        review as review,
        sessions as sessions,
        summary as summary,
        wire as wire,
    )
    from .core.bundled import sample as sample
    from .core.columns import narrow as narrow
    from .core.errors import DataWarning as DataWarning, InputError as InputError
    from .core.models import ModelShape as ModelShape, model_shape as model_shape
    from .core.records import accounting as accounting
    from .core.results import Findings as Findings
    from .core.source import label as label
    from .core.stats import Estimate as Estimate
    from .core.store import load_table as load_table, save_table as save_table
    from .core.table import used as used
    from .parameters import check_parameters as check_parameters
    from .pipeline import explain as explain, explain_request as explain_request
    from .present.notebook import show as show
    from .present.output import save_figure as save_figure, save_figures as save_figures
    from .present.theme import set_theme as set_theme
    from .readers import load_logs as load_logs, load_requests as load_requests, reading_options as reading_options
    from .summary import summarise as summarise
else:
    __all__, __getattr__, __dir__ = exports(__name__)
