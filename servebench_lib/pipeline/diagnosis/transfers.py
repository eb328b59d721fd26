"""Which records are transfers."""

from typing import Any

import numpy as np
import pandas as pd

from ...core.table import IDENTITY, KV_PARTS, STAMPS, identified, unit_of


def skip_reasons(requests: pd.DataFrame) -> "pd.Series[Any]":
    """Why each row is not a transfer to report on; missing for the rows that are."""
    offloaded, unit = requests["offloaded"].to_numpy(), unit_of(requests)
    faults = {"not offloaded" if offloaded.any() else "with no offload on record": ~offloaded}
    faults["unfinished or failed"] = (requests["outcome"] != "ok").to_numpy()
    for name in STAMPS:
        missing = requests[name].isna().to_numpy()
        if name in ("t_prefill_done", "t_first_token") or not missing[offloaded].all():
            faults[f"without {name}"] = missing
    faults[f"with {unit.column} zero or missing"] = ~(requests[unit.column].to_numpy() > 0)
    earlier, names = requests["skip_reason"].factorize()
    reasons = list(dict.fromkeys([*names, *faults]))
    codes = np.select([earlier >= 0, *faults.values()], [earlier, *map(reasons.index, faults)], default=-1)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(reasons)), index=requests.index)


def transfers(requests: pd.DataFrame, reasons: "pd.Series[Any]") -> pd.DataFrame:
    """The rows that `skip_reasons` gave no reason, which the KV tables are about, in order of `t_prefill_done`."""
    rows = np.flatnonzero(reasons.isna())
    rows = rows[requests["t_prefill_done"].to_numpy()[rows].argsort(kind="stable")]
    unit = unit_of(requests)
    names = ["input_length", "cache_hit", "kv_bytes", "t_prefill_done", "prefill_s", "kv_s", "ttft_s"]
    names += [name for name in (*KV_PARTS, "decode_alloc_wait_s") if name in requests]
    table = identified(requests)[[*names, *IDENTITY]].take(rows)
    table[unit.per_key] = table["kv_s"] / table[unit.column] * unit.per
    return table
