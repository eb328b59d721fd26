"""From a path to UTF-8 bytes: compression, encodings and the size limit."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from xopen import xopen

from ..core.errors import InputError
from ..core.source import Source

MAX_BYTES = 2_000_000_000
MAX_FIELDS = 1_000
MAX_ROWS = 20_000_000
MAX_CELLS = 200_000_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def read_bytes(path: Path, source: Source, max_bytes: int = MAX_BYTES, already: int = 0) -> bytes:
    """Return a file's content, decompressed, and as UTF-8 if it was another Unicode encoding.

    `already` bytes of the same run count towards the limit.
    """
    too_large = source.error(f"larger than the limit of {max_bytes:,} bytes; split the file")
    room = max_bytes - already
    try:
        if path.stat().st_size > room:
            raise too_large
        data = path.read_bytes()
    except FileNotFoundError as error:
        raise source.error(f"cannot be read: no such file in {path.absolute().parent}") from error
    except OSError as error:
        raise source.error(f"cannot be read: {error.strerror}") from error
    raw = io.BytesIO(data)
    if xopen(raw, "rb", threads=0) is not raw:
        # Measured before it is kept, so that a refusal takes no memory.
        if any(size > room for size in accumulate(map(len, _decompressed(data, source)))):
            raise too_large
        content = io.BytesIO()
        content.writelines(_decompressed(data, source))
        data = content.getvalue()
        if source.truncated and not data:
            raise InputError(f"{source.path}: the compressed file is truncated; copy it again")
    return _as_utf8(data)


def _as_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding, errors="replace").encode()


def peek(path: Path) -> bytes:
    """Return the content of a file that nobody asked for, to see what it is. Empty if it cannot be read."""
    try:
        return read_bytes(path, Source(str(path)))
    except InputError:
        return b""


def head(path: Path, size: int) -> bytes:
    """Return about the first `size` bytes of what `peek` gives."""
    try:
        with xopen(path, "rb", threads=0) as stream:
            return _as_utf8(stream.read(size))
    except Exception:  # each compression library has its own kinds
        return b""


def _decompressed(data: bytes, source: Source) -> Iterator[bytes]:
    stream: Any = xopen(io.BytesIO(data), "rb", threads=0)
    try:
        while piece := stream.read1(1 << 16):
            yield piece
    except EOFError:
        source.truncated = True
        source.warnings.append("the compressed file is truncated, so the records at its end are lost")
    except Exception as error:  # each compression library has its own kinds
        raise source.error(f"damaged compressed data: {error}") from error


def check_size(rows: int, fields: int, source: Source) -> None:
    """Called as soon as a header, or the part read so far, gives these counts."""
    if fields > MAX_FIELDS:
        raise source.error(f"more than the limit of {MAX_FIELDS:,} different fields; expected one record a request")
    if rows > MAX_ROWS:
        raise source.error(f"{rows:,} records are more than the limit of {MAX_ROWS:,}; split the file")
    if rows * fields > MAX_CELLS:
        raise source.error(f"{rows:,} records of {fields:,} fields are more than the limit of {MAX_CELLS:,} cells")


def decode(data: bytes, source: Source) -> str:
    """Strict UTF-8, except that a character cut in half at the very end is left out."""
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise source.error(f"line {line} is not UTF-8 text; save the file as UTF-8") from error


def log_lines(data: bytes, marker: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines of a log that hold `marker`, without colour codes."""
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        if marker in line:
            for part in _COLOUR.sub("", line).split("\r"):
                if marker in part:
                    yield number, part
