"""A command's result as text or as JSON."""

import json
import math
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from ..core.findings import Findings, table_text
from ..core.options import Option

JSON_VERSION = 1


def in_flags(text: str) -> str:
    for option in Option:
        text = text.replace(option.parameter, option.flag)
    return text


def write(as_json: bool, result: dict[str, Any], found: Findings, tables: dict[str, pd.DataFrame]) -> None:
    """JSON holds `result`, then any other numbers behind the findings, then the findings."""
    if as_json:
        others = {name: value for name, value in vars(found.numbers).items() if name not in result}
        content = {"format_version": JSON_VERSION, **result, **others, "findings": list(map(in_flags, found.values()))}
        print(json.dumps(plain(content), indent=2))
    else:
        print(
            in_flags(str(found)),
            *(f"{name}\n{table_text(table)}" for name, table in tables.items() if len(table)),
            sep="\n\n",
        )


def plain(value: Any) -> Any:
    """Strict JSON: tables become lists of rows, records objects, and what is not a finite number null."""
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if is_dataclass(value) or isinstance(value, SimpleNamespace):
        return plain(vars(value))
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
