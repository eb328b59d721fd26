"""From a path to UTF-8 bytes: compression, encodings and the size limit."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..source import Source

MAX_BYTES = 2_000_000_000
_BOMS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def read_bytes(path: Path, source: Source, max_bytes: int = MAX_BYTES) -> bytes:
    """A file's content, unzipped, and as UTF-8 if it has a byte-order mark."""
    too_large = source.error(f"larger than the limit of {max_bytes:,} bytes; split the file")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        data = path.read_bytes()
    except OSError as error:
        raise source.error(f"cannot be read: {error.strerror}") from error
    if data.startswith(b"\x1f\x8b"):
        pieces, size = [], 0
        try:
            with gzip.open(path) as stream:
                while piece := stream.read1(1 << 20):
                    pieces.append(piece)
                    if (size := size + len(piece)) > max_bytes:
                        raise too_large
        except EOFError:
            source.warnings.append("the gzip stream is cut off; its readable part was used")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise source.error(f"damaged gzip data: {error}") from error
        data = b"".join(pieces)
    for mark, encoding in _BOMS.items():
        if data.startswith(mark):
            return data.decode(encoding, errors="replace").encode()
    return data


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
