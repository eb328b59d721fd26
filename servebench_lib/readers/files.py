"""From a path to UTF-8 bytes: compression, encodings and the size limit."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from ..core.source import Source

MAX_BYTES = 2_000_000_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def read_bytes(path: Path, source: Source, max_bytes: int = MAX_BYTES) -> bytes:
    """A file's content, decompressed, and as UTF-8 if it was another Unicode encoding."""
    too_large = source.error(f"larger than the limit of {max_bytes:,} bytes; split the file")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        raw = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise source.error(f"cannot be read: {error.strerror}") from error
    content: Any = xopen(raw, "rb", threads=0)
    if content is not raw:
        stream, content = content, io.BytesIO()
        try:
            while content.tell() <= max_bytes and content.write(stream.read1(1 << 16)):
                pass
        except EOFError:
            source.warnings.append("the compressed stream is cut off; its readable part was used")
        except Exception as error:  # each compression library has its own kinds
            raise source.error(f"damaged compressed data: {error}") from error
        if content.tell() > max_bytes:
            raise too_large
    data: bytes = content.getvalue()
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding, errors="replace").encode()


def decode(data: bytes, source: Source) -> str:
    """Strict UTF-8, except that a character cut in half at the very end is left out."""
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise source.error(f"line {line} is not UTF-8 text; save the file as UTF-8") from error


def log_lines(data: bytes, marker: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a log that hold `marker`, without colour codes."""
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        if marker in line:
            for part in _COLOUR.sub("", line).split("\r"):
                if marker in part:
                    yield number, part
