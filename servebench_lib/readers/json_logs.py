"""A log of JSON lines, as vLLM's JSON formatter or a container runtime writes it, turned back into plain lines."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_MESSAGE_KEYS = ("message", "msg", "log")
_TIME_KEYS = ("asctime", "time", "timestamp")
# A process name or a container's name may come before the object.
_RECORD = re.compile(rb'^[^{\n]{0,200}(\{"[^\n]*\})[ \t\r]*$', re.MULTILINE)


def as_plain_lines(data: bytes) -> bytes:
    """Return the log with each JSON record as its time and its message. Lines keep their numbers."""
    return _RECORD.sub(_plain_line, data) if b'{"' in data else data


def _plain_line(line: re.Match[bytes]) -> bytes:
    try:
        record = json.loads(line[1])
    except (ValueError, RecursionError):
        return line[0]
    message = next((record[key] for key in _MESSAGE_KEYS if isinstance(record.get(key), str)), None)
    if message is None:
        return line[0]
    text = as_plain_lines(f"{message.rstrip()}\n{record.get('exc_info') or ''}".encode(errors="replace"))
    # A carriage return parts the lines of one message without changing the numbers of later lines.
    return f"{_stamp(record)} log: ".encode(errors="replace") + text.rstrip().replace(b"\n", b"\r")


def _stamp(record: dict[str, Any]) -> str:
    """Return the record's time, in UTC if it names its zone."""
    stamp = next((record[key] for key in _TIME_KEYS if isinstance(record.get(key), str)), "")
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(stamp)
        if moment.tzinfo:
            return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
    return stamp
