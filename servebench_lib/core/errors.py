"""What the library raises and warns about bad input, and the options that those messages name."""

import re
from enum import Enum
from numbers import Real
from pathlib import Path


class Option(Enum):
    """In a message it reads as the parameter. The command line prints its `flag` instead."""

    BLOCK_TOKENS = "block_tokens=...", "--block-tokens"
    BY = "by=...", "--by"
    CLOSED_LOOP = "closed_loop=...", "--closed-loop"
    FIELDS = 'fields={"ours": "theirs"}', "--map ours=theirs"
    HOST_GBPS = "host_gbps=...", "--host-gbps"
    INCLUDE = "include=...", "--with"
    KV_BYTES = "kv_bytes_per_token=...", "--kv-bytes-per-token"
    LINK_GBPS = "link_gbps=...", "--link-gbps"
    LOGS = "logs=...", "--log"
    MODEL = "model=...", "--model"
    OFFLOAD_CLASS = "offload_class=...", "--offload-class"
    OVERWRITE = "overwrite=True", "--overwrite"
    PREFILL_WORKERS = "prefill_workers=...", "--prefill-workers"
    RAN_WITH = "ran_with=...", "--ran-with"
    RUN = "run=N", "--run N"
    SWEEP_OFFLOAD = "sb.capacity.sweep_offload", "--sweep-offload"
    TIME_UNIT = "time_unit=...", "--time-unit"
    UTC_OFFSET = "utc_offset_h=...", "--log-utc-offset"

    def __init__(self, parameter: str, flag: str) -> None:
        self.parameter = parameter
        self.flag = flag

    def __str__(self) -> str:
        return self.parameter


class InputError(ValueError):
    """A file or an argument that cannot be used. The message names it and the cause."""

    def without_quotes(self) -> str:
        """Return the message without the text that it quotes from a file, for a report that others will read."""
        return re.sub(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1(?!\w)""", "(not shown)", str(self))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this one line instead of the calls that led here."""
        return [f"{type(self).__name__}: {self}"]


class ExistsError(InputError):
    """A file that would be overwritten."""

    path: Path


class DataWarning(UserWarning):
    """Input that was usable only after a repair or with something left out."""


def require_positive(**arguments: float | None) -> None:
    """Refuse any argument that is given and is not a finite number above zero."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < float("inf")):
            raise InputError(f"{name}={value!r}: must be a finite number above zero")
