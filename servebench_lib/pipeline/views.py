"""The fit of a request table that may be a selection from a larger run."""

import pandas as pd

from ..core.columns import widened
from .attribution import Pipeline
from .settings import RanWith


def pipeline_of(requests: pd.DataFrame, ran_with: RanWith | None = None) -> Pipeline:
    """Return the whole run's fit, as a view of the selection if the table is narrowed."""
    whole = widened(requests)
    fitted = Pipeline(whole, ran_with)
    return fitted if whole is requests else fitted.view(requests)
