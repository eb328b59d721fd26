"""The options that messages tell people to set. Each has one spelling in Python and one on the command line."""

from enum import Enum


class Option(Enum):
    """In a message it reads as the parameter. The command line prints its `flag` instead."""

    BLOCK_TOKENS = "block_tokens=...", "--block-tokens"
    CLOSED_LOOP = "closed_loop=...", "--closed-loop"
    FIELDS = 'fields={"ours": "theirs"}', "--map ours=theirs"
    INCLUDE = "include=...", "--with"
    KV_BYTES = "kv_bytes_per_token=...", "--kv-bytes-per-token"
    MODEL = "model=...", "--model"
    OFFLOAD_CLASS = "offload_class=...", "--offload-class"
    OVERWRITE = "overwrite=True", "--overwrite"
    RUN = "run=N", "--run N"
    TIME_UNIT = "time_unit=...", "--time-unit"
    UTC_OFFSET = "utc_offset_h=...", "--log-utc-offset"

    def __init__(self, parameter: str, flag: str) -> None:
        self.parameter, self.flag = parameter, flag

    def __str__(self) -> str:
        return self.parameter
