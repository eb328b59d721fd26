"""Worker names without the credentials that a URL may hold."""

import re

import pandas as pd

from .values import TEXT

# A password may hold a slash or a question mark. What follows the colon then cannot be a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^/?#:\[]*:(?!\d+(?:[/?#]|$)).*@|[^/?#]*@)")
_USER_INFO_WITHOUT_SCHEME = re.compile(r"^(?!\w+://)(?:[^?@]*:.*@|[^?]*@(?=[^@]*:\d))")
_QUERY = re.compile(r"\?.*|[#;][^#;]*=.*", re.DOTALL)
_MIN_REQUESTS_PER_WORKER = 5


def strip_credentials(requests: pd.DataFrame) -> None:
    """Remove user info and queries from the worker columns, and keep the full names as `<column>_original`."""
    for column in requests.columns.intersection(["prefill_worker", "decode_worker"]):
        counts = requests[column].value_counts(sort=False)
        safe = _safe_names(counts) if len(counts) else {}
        if any(name != shown for name, shown in safe.items()):
            if f"{column}_original" not in requests:
                requests[f"{column}_original"] = requests[column]
            requests[column] = requests[column].map(safe).astype(TEXT)


def _safe_names(counts: "pd.Series[int]") -> dict[str, str]:
    """Return the name to show for each logged name.

    User info identifies the caller, so it never separates two workers. A query may select a worker, as in
    `?dp_rank=1`, so the queries of one address are numbered. Queries that hardly repeat are signatures, and are not.
    """
    names = pd.DataFrame({"logged": counts.index.astype(str), "requests": counts.to_numpy()})
    names["worker"] = [_USER_INFO.sub("", name) for name in names["logged"]]
    names["worker"] = [_USER_INFO_WITHOUT_SCHEME.sub("", name) for name in names["worker"]]
    names["address"] = [_QUERY.sub("", name) for name in names["worker"]]
    by_address = names.groupby("address")
    variants = by_address["worker"].transform("nunique")
    repeated = by_address["requests"].transform("sum") >= _MIN_REQUESTS_PER_WORKER * variants
    number = by_address["worker"].rank(method="dense").astype(int).astype(str)
    shown = names["address"].mask((variants > 1) & repeated, names["address"] + " (" + number + ")")
    return dict(zip(names["logged"], shown, strict=True))
