"""What all wire measurements share: a memory check before, a record of their settings, and reuse from disk."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from ..core.errors import InputError
from ..core.store import Provenance, load_table, provenance, save_table
from ..readers.encoding import FORMS
from .codecs import Codec
from .payload import Payload, field_sizes

USUAL_TOKENS = 58_000
_BODIES_IN_MEMORY = 8  # These are the sample and the copies that the hungriest codec holds at once.
_IDS = {"uniform": "synthetic uniform ids", "skewed": "synthetic skewed ids", "own": "your ids in a synthetic body"}


@dataclass
class Measurement(Provenance):
    """What a wire measurement stores beside its rows.

    Attributes:
        routing: "uniform", "skewed" or "own".
        sent_as: Today's encoding, as a key of `FORMS`.
        tokens: The length that was timed. For a sweep, it is the length at which codecs are compared.
        body_bytes: Only `time_paths` stores this and the next two.
        model_uses_stdlib_json: Only `time_http` stores this and the next, which are what FastAPI was seen to do.
    """

    model: str = ""
    routing: str = ""
    sent_as: str = "int32"
    repeats: int = 0
    seed: int = 0
    tokens: int | None = None
    policy_fraction: float | None = None
    body_bytes: int | None = None
    routing_bytes: int | None = None
    uint8_bytes: int | None = None
    model_uses_stdlib_json: bool | None = None
    minus_infinity: str | None = None

    def label(self) -> str:
        """Return what was measured and where, for a context line or a footnote."""
        if not self.model:  # `concat` keeps what tables store only if it is the same in all.
            return "Several measurements joined, with synthetic payloads"
        return (
            f"{self.model}, {_IDS[self.routing]}, today as {FORMS[self.sent_as]}; "
            f"up to {self.repeats} runs on {self.machine}"
        )


def describe(table: pd.DataFrame, payload: Payload, **settings: Any) -> pd.DataFrame:
    """Return the table with its `Measurement` attached."""
    settings.update(provenance(), seed=payload.seed, sent_as=payload.sent_as.form)
    return Measurement(model=payload.shape.name, routing=payload.kind, **settings).attach(table)


def require_memory(tokens: int, payload: Payload, bodies: int = _BODIES_IN_MEMORY) -> None:
    """Raise `InputError` unless this many bodies fit in the free memory."""
    needed = bodies * int(field_sizes(tokens, payload.shape)["bytes"].sum())
    free = psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"tokens={tokens:,}: measuring needs about {needed / 1e9:,.1f} GB and {free / 1e9:.1f} GB "
            "is free; use fewer tokens, or field_sizes() for the sizes alone"
        )


def compared_at(lengths: Iterable[int], wanted: int | None) -> int:
    """Return the length nearest to the one that is wanted, which by default is 58,000 tokens."""
    return int(min(lengths, key=lambda tokens: abs(tokens - (wanted or USUAL_TOKENS))))


def remembered(
    folder: str | os.PathLike[str] | None, measure: Callable[..., pd.DataFrame], *args: Any, **options: Any
) -> pd.DataFrame:
    """Return `measure(*args, **options)`, which is saved in `folder` and read back when it is asked for again.

    The file's name holds a digest of the arguments, and of the files that they name, so other inputs are measured
    afresh. A codec counts by its name: after changing one, delete the file.
    """
    if folder is None:
        return measure(*args, **options)
    digest = hashlib.sha256(json.dumps([args, options], default=_identity, sort_keys=True).encode())
    for value in (*args, *map(options.get, sorted(options))):
        if isinstance(value, str | os.PathLike):
            file = Path(value, "config.json") if os.path.isdir(value) else Path(value)
            if os.path.isfile(file):
                digest.update(file.read_bytes())
    path = Path(folder, f"{measure.__name__}-{digest.hexdigest()[:10]}.parquet")
    if not path.exists():
        save_table(measure(*args, **options), path)
    return load_table(path)


def _identity(value: Any) -> str:
    """Return the text that stands for an argument in the digest."""
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return value.name if isinstance(value, Codec) else str(value)
