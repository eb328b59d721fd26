"""A chunk is not a token: what a client's stream shows of when tokens were made."""

import numpy as np
import pandas as pd

from .source import Source
from .stats import Array

_LEAST_TOKEN_S = 1e-5  # no engine makes tokens faster, so these were made before the first chunk was sent
_SHORT_REPLY = 4
_LARGEST_CHUNK = 64
_LEAST_STREAMS = 5


def add_first_chunks(rows: pd.DataFrame, source: Source) -> None:
    """Blank the first token of replies that came whole, and add `first_chunk_tokens` if a first chunk holds several."""
    length = rows["output_length"]
    whole = (length > _SHORT_REPLY) & (rows["decode_s"] < _LEAST_TOKEN_S * length) & (rows["outcome"] == "ok")
    if whole.any() and rows["t_prefill_done"].isna().all():  # a proxy that times prefill may just not wait for the end
        rows.loc[whole, ["t_first_token", "ttft_s", "kv_s", "decode_s"]] = np.nan
        source.warnings.append(f"{whole.sum():,} replies came as one chunk, so their first token's time is unknown")
    if "gaps_s" not in rows:
        return
    gaps = np.array([len(each) if isinstance(each, list | np.ndarray) else 0 for each in rows["gaps_s"]])
    streamed = (gaps > 0) & (length > gaps).to_numpy() & (rows["outcome"] == "ok").to_numpy()
    if streamed.sum() < _LEAST_STREAMS:
        return
    first = _first_chunk(length.to_numpy()[streamed], gaps[streamed])
    if first > 1:
        rows["first_chunk_tokens"] = (length - gaps).clip(upper=first).where(streamed)
        source.warnings.append(f"a first chunk holds {first} tokens, so TTFT includes making the other {first - 1}")


def _first_chunk(tokens: Array, gaps: Array) -> int:
    """Its tokens, if one size of first chunk and one of the others give the number of gaps in nearly all replies.

    Otherwise chunks vary, as under speculative decoding, where the first token comes alone.
    """
    possible = {}
    for size in range(1, _LARGEST_CHUNK + 1):
        # The last chunk holds from one token to `size`.
        low, high = np.quantile(tokens - size * gaps, [0.05, 0.95], method="nearest").astype(int).tolist()
        sizes = range(max(high, 1), low + size)
        if sizes:
            possible[size] = sizes
    if any(sizes[0] == size and len(set(gaps)) == 1 for size, sizes in possible.items()):  # equal replies, evenly cut
        return next(size for size, sizes in possible.items() if sizes[0] == size)
    if not possible or any(1 in sizes for sizes in possible.values()):
        return 1
    return next((size for size, sizes in possible.items() if size in sizes), possible[max(possible)][0])
