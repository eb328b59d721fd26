"""A binary frame for named arrays. It needs only numpy, so it can be copied into a server.

Version 1, little-endian:

    magic "SBWF" | version u16 | flags u16 | header length u32
    header: JSON {"metadata": ..., "arrays": [{"name", "shape", "dtype", "original"}, ...]}
    each array's bytes in C order, starting at a multiple of 8
    with flag 1, the CRC-32 of all the above, as u32
"""

import io
import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSION = 1
MAX_HEADER_BYTES = 1 << 24
_MAGIC, _CHECKSUM = b"SBWF", 1
_PREFIX, _CRC = struct.Struct("<4sHHI"), struct.Struct("<I")
_INTEGERS = ("|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8")
_DTYPES = (*_INTEGERS, "<f2", "<f4", "<f8", "|b1")
_BLOCK = 1 << 16  # elements; a block is checked and narrowed while it is still in cache


class FrameError(ValueError):
    """Bytes that are not a whole, well-formed frame, or a value that a frame cannot hold."""


def narrowest(values: NDArray[Any]) -> np.dtype[Any]:
    """The smallest integer type that holds these integers."""
    low, high = 0, 0
    for block in _blocks(values):
        low, high = min(low, int(block.min())), max(high, int(block.max()))
    return next(np.dtype(t) for t in _INTEGERS if np.iinfo(t).min <= low and high <= np.iinfo(t).max)


def pack(arrays: Mapping[str, ArrayLike], metadata: Any = None, *, checksum: bool = False) -> bytes:
    """Put arrays into one binary frame. Integers travel in the narrowest type that holds them.

    Args:
        arrays: Arrays of numbers, by name.
        metadata: Anything that JSON can hold.
        checksum: Add a CRC-32, which catches a flipped bit.

    Returns:
        The frame.

    Raises:
        FrameError: For a value that a frame cannot hold.

    Example:
        >>> pack({"ids": [[1, 2], [3, 4]]}, {"turn": 1})[:4]
        b'SBWF'
    """
    values = {name: np.asarray(array) for name, array in arrays.items()}
    entries = []
    for name, array in values.items():
        original = array.dtype.newbyteorder("<").str
        if not isinstance(name, str) or original not in _DTYPES:
            raise FrameError(f"array {name!r} of {array.dtype}: needs a text name and a number type")
        dtype = "|u1" if original in _INTEGERS else original
        entries.append({"name": name, "shape": array.shape, "dtype": dtype, "original": original})
    try:
        # Every type code has three characters, so the header can be rewritten in place below.
        header_bytes = len(_header(entries, metadata))
    except (TypeError, ValueError) as error:
        raise FrameError(f"metadata is not JSON: {error}") from None
    if header_bytes > MAX_HEADER_BYTES:
        raise FrameError(f"the header is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
    out = io.BytesIO()
    out.write(_PREFIX.pack(_MAGIC, VERSION, _CHECKSUM * checksum, header_bytes) + bytes(header_bytes))
    for entry, array in zip(entries, values.values(), strict=True):
        out.write(bytes(-out.tell() % 8))
        if entry["original"] in _INTEGERS:
            if _write_if_bytes(out, array):
                continue
            entry["dtype"] = narrowest(array).str
        for block in _blocks(array):
            out.write(block.astype(str(entry["dtype"]), copy=False).data)
    out.truncate()
    end = out.tell()
    out.seek(_PREFIX.size)
    out.write(_header(entries, metadata))
    if checksum:
        out.seek(end)
        out.write(_CRC.pack(zlib.crc32(out.getbuffer())))
    return out.getvalue()


def unpack(frame: bytes | bytearray | memoryview, *, widen: bool = False) -> tuple[dict[str, NDArray[Any]], Any]:
    """Read a frame. Its structure and lengths are checked before any array is touched.

    Args:
        frame: What `pack` gave.
        widen: Give copies in the original types. Otherwise they are read-only views in the narrow types, on which
            arithmetic can wrap.

    Returns:
        The arrays by name, and the metadata.

    Raises:
        FrameError: For bytes that are not a whole, well-formed frame.

    Example:
        >>> arrays, metadata = unpack(pack({"ids": [1, 2]}, {"turn": 1}))
        >>> arrays["ids"], metadata
        (array([1, 2], dtype=uint8), {'turn': 1})
    """
    data = memoryview(frame).cast("B")
    if len(data) < _PREFIX.size:
        raise FrameError(f"truncated frame: {len(data)} bytes is less than its fixed prefix")
    magic, version, flags, header_bytes = _PREFIX.unpack_from(data)
    if magic != _MAGIC:
        raise FrameError(f"not a frame: it starts with {magic!r}, not {_MAGIC!r}")
    if version != VERSION or flags & ~_CHECKSUM:
        raise FrameError(f"frame version {version} with flags {flags} is not supported")
    end, position = len(data) - _CRC.size * flags, _PREFIX.size + header_bytes
    if position > end or header_bytes > MAX_HEADER_BYTES:
        raise FrameError(f"truncated or oversized header: it claims {header_bytes:,} bytes of {len(data):,}")
    arrays = {}
    try:
        header = json.loads(bytes(data[_PREFIX.size : position]))
        for entry in header["arrays"]:
            name, shape, dtype, original = (entry[k] for k in ("name", "shape", "dtype", "original"))
            narrowed = dtype in _INTEGERS and original in _INTEGERS
            if not isinstance(name, str) or name in arrays or not (narrowed or dtype == original in _DTYPES):
                raise ValueError(f"bad name or type in {str(entry)[:100]}")
            if not isinstance(shape, list) or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
                raise ValueError(f"bad shape for {name!r}")
            start = position + -position % 8
            position = start + math.prod(shape) * np.dtype(dtype).itemsize
            if position > end:
                raise FrameError(f"truncated frame: {name!r} needs more than its {len(data):,} bytes")
            arrays[name] = np.frombuffer(data[start:position], dtype).reshape(shape)
        metadata = header["metadata"]
    except FrameError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FrameError(f"malformed frame header: {error!r}") from None
    if position != end:
        raise FrameError(f"malformed frame: {end - position:,} bytes follow the last array")
    if flags and zlib.crc32(data[:end]) != _CRC.unpack_from(data, end)[0]:
        raise FrameError("damaged frame: the checksum does not match")
    if widen:
        arrays = {e["name"]: arrays[e["name"]].astype(e["original"]) for e in header["arrays"]}
    return arrays, metadata


def _header(entries: list[dict[str, Any]], metadata: Any) -> bytes:
    return json.dumps({"metadata": metadata, "arrays": entries}, separators=(",", ":")).encode()


def _blocks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = np.ascontiguousarray(array).reshape(-1)
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def _write_if_bytes(out: io.BytesIO, array: NDArray[Any]) -> bool:
    """The usual case in one pass over memory: write as uint8, or step back at the first misfit."""
    start = out.tell()
    for block in _blocks(array):
        if not 0 <= np.bitwise_or.reduce(block) <= 255:
            out.seek(start)
            return False
        out.write(block.astype(np.uint8).data)
    return True
