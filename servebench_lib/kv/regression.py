"""The two classic tables of KV time against input length, as plain functions of a DataFrame."""

from collections.abc import Sequence

import pandas as pd

from ..core.errors import InputError
from ..core.table import TOKENS, Unit, listing, unit_of
from ..pipeline.diagnosis.transfers import skip_reasons, transfers
from . import tables


def regress(requests: pd.DataFrame, *, uncached: bool = False) -> pd.DataFrame:
    """Least squares of KV time on input length.

    Args:
        requests: A request table, or any DataFrame with `input_length` and `kv_s` in time order.
        uncached: Regress on the tokens that were not cached, to see whether cached prefixes travel.

    Returns:
        The rows `setup_s`, `s_per_1k` and `r2`, each with its `value` and a 95% interval from `low` to `high`.

    Example:
        >>> import pandas as pd
        >>> import servebench_lib as sb
        >>> transfers = pd.DataFrame({"input_length": [1000, 2000, 3000], "kv_s": [0.3, 0.5, 0.7]})
        >>> sb.kv.regress(transfers)["value"].round(3).to_dict()
        {'setup_s': 0.1, 's_per_1k': 0.2, 'r2': 1.0}
    """
    rows, unit = _transfers(requests)
    return pd.DataFrame(tables.fit(rows, unit, uncached=uncached).values(), index=["setup_s", unit.per_key, "r2"])


def cv_bins(requests: pd.DataFrame, *, edges: Sequence[float] | None = None) -> pd.DataFrame:
    """How much KV time per 1,000 tokens varies among transfers of a like length.

    Args:
        requests: A request table, or any DataFrame with `input_length` and `kv_s`.
        edges: The bins' edges in tokens. By default 20k, 35k, 50k, 75k and 120k, or the data's
            quartiles if most transfers fall outside those.

    Returns:
        A row for each bin of three transfers or more: `label`, `n`, `mean_s_per_1k`, and `cv`, the
        sample standard deviation over the mean.

    Example:
        >>> import pandas as pd
        >>> import servebench_lib as sb
        >>> transfers = pd.DataFrame({"input_length": [25_000] * 3, "kv_s": [0.5, 1.0, 1.5]})
        >>> sb.kv.cv_bins(transfers).round(3).to_dict("records")
        [{'label': '20-35k', 'n': 3, 'mean_s_per_1k': 0.04, 'cv': 0.5}]
    """
    return tables.bins(*_transfers(requests), edges)


def _transfers(table: pd.DataFrame) -> tuple[pd.DataFrame, Unit]:
    if "skip_reason" in table:
        return transfers(table, skip_reasons(table)), unit_of(table)
    if not {"input_length", "kv_s"} <= set(table.columns):
        raise InputError(f"requests: needs the columns input_length and kv_s; found {listing(table.columns)}")
    rows = table[(table["input_length"] > 0) & table["kv_s"].notna()]
    return rows.assign(
        s_per_1k=rows["kv_s"] / rows["input_length"] * TOKENS.per, cache_hit=rows.get("cache_hit", 0)
    ), TOKENS
