"""A binary frame for named arrays. It needs only numpy, so it can be copied into a server.

Little-endian:

    magic "SBWF" | version u16 | flags u16 | header length u32
    header: JSON {"metadata": ..., "arrays": [{"name", "shape", "dtype", "original"}, ...]}
    each array's bytes in C order, starting at a multiple of 8
    with flag 1, the CRC-32 of all the above, as u32

That is version 1. A frame is version 2 only if one of its entries also has "bits" and "offset". Such an array holds
each value less the offset in planes, the lowest first: `bits // 8` planes of a byte a value, then `bits % 8` planes of
a bit a value. In a bit plane the first value is the lowest bit, and the last byte is filled up with zeros.
"""

import io
import itertools
import json
import math
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSION, BITS_VERSION = 1, 2
MAX_HEADER_BYTES = 1 << 24
_MAGIC, _CHECKSUM = b"SBWF", 1
_PREFIX, _CRC = struct.Struct("<4sHHI"), struct.Struct("<I")
_INTEGERS = ("|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8")
_DTYPES = (*_INTEGERS, "<f2", "<f4", "<f8", "|b1")
_BLOCK = 1 << 16  # elements
_MAX_AXES, _MAX_BITS = 32, 31

_Entry = dict[str, Any]
_Range = tuple[int, int]
_Writer = Callable[[slice, NDArray[Any]], None]


class FrameError(ValueError):
    """Bytes that are not a whole, well-formed frame, or a value that a frame cannot hold."""


def narrowest(values: NDArray[Any]) -> np.dtype[Any]:
    """The smallest integer type that holds these integers."""
    return np.dtype(_narrowest(_range(_flat(values))))


def pack(arrays: Mapping[str, ArrayLike], metadata: Any = None, *, checksum: bool = False, bits: bool = False) -> bytes:
    """Put arrays into one binary frame. Integers travel in the narrowest type that holds them.

    Args:
        arrays: Arrays of numbers, by name.
        metadata: Anything that JSON can hold.
        checksum: Add a CRC-32, which catches a flipped bit.
        bits: Pack integers to the bits that they need, such as 9 for 384 experts. That is smaller and slower, and
            the receiver must know version 2.

    Returns:
        The frame.

    Raises:
        FrameError: For a value that a frame cannot hold.

    Example:
        >>> pack({"ids": [[1, 2], [3, 4]]}, {"turn": 1})[:4]
        b'SBWF'
    """
    file = io.BytesIO()

    def allocate(size: int) -> memoryview:
        nonlocal file
        file = io.BytesIO(bytes(size))  # which gives its bytes up again without a copy
        return file.getbuffer()

    _pack(arrays, metadata, checksum, bits, allocate).release()
    return file.getvalue()


def pack_buffer(
    arrays: Mapping[str, ArrayLike], metadata: Any = None, *, checksum: bool = False, bits: bool = False
) -> memoryview:
    """The same frame as `pack` gives, in a buffer that a server can send as it is.

    It is quicker for a large frame, since numpy asks the system for huge pages and `bytes` does not.

    Args:
        arrays: Arrays of numbers, by name.
        metadata: Anything that JSON can hold.
        checksum: Add a CRC-32.
        bits: Pack integers to the bits that they need.

    Returns:
        The frame, in memory of its own.

    Example:
        >>> pack_buffer({"ids": [1, 300]}) == pack({"ids": [1, 300]})
        True
    """
    return _pack(arrays, metadata, checksum, bits, lambda size: np.empty(size, np.uint8).data)


def unpack(frame: bytes | bytearray | memoryview, *, widen: bool = True) -> tuple[dict[str, NDArray[Any]], Any]:
    """Read a frame. Its structure and lengths are checked before any array is touched.

    Args:
        frame: What `pack` or `pack_buffer` gave.
        widen: Give copies in the sender's types. False is quicker, and gives read-only arrays in the narrow types, on
            which arithmetic can wrap.

    Returns:
        The arrays by name, and the metadata.

    Raises:
        FrameError: For bytes that are not a whole, well-formed frame.

    Example:
        >>> arrays, metadata = unpack(pack({"ids": [1, 2]}, {"turn": 1}))
        >>> arrays["ids"], metadata
        (array([1, 2]), {'turn': 1})
    """
    data = memoryview(frame).cast("B").toreadonly()
    if len(data) < _PREFIX.size:
        raise FrameError(f"truncated frame: {len(data)} bytes is less than its fixed prefix")
    magic, version, flags, header_bytes = _PREFIX.unpack_from(data)
    if magic != _MAGIC:
        raise FrameError(f"not a frame: it starts with {magic!r}, not {_MAGIC!r}")
    if version not in (VERSION, BITS_VERSION) or flags & ~_CHECKSUM:
        raise FrameError(f"frame version {version} with flags {flags} is not supported")
    end, position = len(data) - _CRC.size * flags, _PREFIX.size + header_bytes
    if position > end or header_bytes > MAX_HEADER_BYTES:
        raise FrameError(f"truncated or oversized header: it claims {header_bytes:,} bytes of {len(data):,}")
    try:
        header, starts = json.loads(bytes(data[_PREFIX.size : position])), {}
        entries, metadata = header["arrays"], header["metadata"]
        for entry in entries:
            _check(entry, version)
            if entry["name"] in starts:
                raise ValueError(f"{entry['name']!r} comes twice")
            starts[entry["name"]] = position + -position % 8
            if (position := starts[entry["name"]] + _size(entry)) > end:
                raise FrameError(f"truncated frame: {entry['name']!r} needs more than its {len(data):,} bytes")
        if position != end:
            raise FrameError(f"malformed frame: {end - position:,} bytes follow the last array")
        if flags and zlib.crc32(data[:end]) != _CRC.unpack_from(data, end)[0]:
            raise FrameError("damaged frame: the checksum does not match")
        return {entry["name"]: _read(data[starts[entry["name"]] :], entry, widen) for entry in entries}, metadata
    except FrameError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise FrameError(f"malformed frame header: {error!r}") from None


def _pack(
    arrays: Mapping[str, ArrayLike], metadata: Any, checksum: bool, bits: bool, allocate: Callable[[int], memoryview]
) -> memoryview:
    """Types are guessed from a sample and checked while writing, so memory is read once unless the guess was wrong."""
    values = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in values.items():
        if not isinstance(name, str) or array.dtype.newbyteorder("<").str not in _DTYPES or array.ndim > _MAX_AXES:
            raise FrameError(
                f"array {name!r} of {array.dtype}: needs a text name, a number type and at most {_MAX_AXES} axes"
            )
    entries = [_entry(name, array, _guess(array), bits) for name, array in values.items()]
    while True:
        header = _header(entries, metadata, checksum)
        starts = list(
            itertools.accumulate(map(_size, entries), lambda at, size: at + -at % 8 + size, initial=len(header))
        )
        frame = allocate(starts[-1] + _CRC.size * checksum)
        frame[: len(header)], needed = header, []
        for entry, array, at in zip(entries, values.values(), starts, strict=False):
            frame[at : at + -at % 8] = bytes(-at % 8)
            needed.append(_entry(entry["name"], array, _write(frame[at + -at % 8 :], entry, array), bits))
        if needed == entries:
            break
        entries = needed
    if checksum:
        _CRC.pack_into(frame, starts[-1], zlib.crc32(frame[: starts[-1]]))
    return frame


def _header(entries: list[_Entry], metadata: Any, checksum: bool) -> bytes:
    try:
        header = json.dumps({"metadata": metadata, "arrays": entries}, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise FrameError(f"metadata is not JSON: {error}") from None
    if len(header) > MAX_HEADER_BYTES:
        raise FrameError(f"the header is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
    version = BITS_VERSION if any("bits" in entry for entry in entries) else VERSION
    return _PREFIX.pack(_MAGIC, version, _CHECKSUM * checksum, len(header)) + header


def _entry(name: str, array: NDArray[Any], span: _Range, bits: bool) -> _Entry:
    original = array.dtype.newbyteorder("<").str
    entry = {"name": name, "shape": array.shape, "dtype": original, "original": original}
    if original not in _INTEGERS:
        return entry
    dtype, needed = _narrowest(span), max((span[1] - span[0]).bit_length(), 1)
    saves = bits and needed <= _MAX_BITS and needed < 8 * np.dtype(dtype).itemsize
    return entry | {"dtype": dtype} | ({"bits": needed, "offset": span[0]} if saves else {})


def _check(entry: _Entry, version: int) -> None:
    name, shape, dtype, original = (entry[key] for key in ("name", "shape", "dtype", "original"))
    narrowed = dtype in _INTEGERS and original in _INTEGERS
    if not isinstance(name, str) or not (narrowed or dtype == original in _DTYPES):
        raise ValueError(f"bad name or type in {str(entry)[:100]}")
    if not isinstance(shape, list) or len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"bad shape for {name!r}")
    if "bits" in entry:
        whole = version == BITS_VERSION and narrowed and type(entry["bits"]) is type(entry["offset"]) is int
        if not (
            whole and 0 < entry["bits"] < 8 * np.dtype(dtype).itemsize and np.iinfo(dtype).min <= entry["offset"] <= 0
        ):
            raise ValueError(f"bad bits or offset for {name!r}")


def _size(entry: _Entry) -> int:
    count: int = math.prod(entry["shape"])
    whole, rest = divmod(int(entry.get("bits", 8 * np.dtype(entry["dtype"]).itemsize)), 8)
    return whole * count + rest * -(-count // 8)


def _planes(data: memoryview, entry: _Entry) -> tuple[NDArray[Any], NDArray[Any]]:
    """The byte planes and the bit planes, a row each."""
    count, (whole, rest) = math.prod(entry["shape"]), divmod(entry["bits"], 8)
    raw = np.frombuffer(data, np.uint8, _size(entry))
    return raw[: whole * count].reshape(whole, count), raw[whole * count :].reshape(rest, -(-count // 8))


def _write(data: memoryview, entry: _Entry, array: NDArray[Any]) -> _Range:
    """Returns the range that the values really have."""
    flat = _flat(array)
    if "bits" in entry:
        return _range(flat, _plane_writer(data, entry))
    out = np.frombuffer(data, entry["dtype"], array.size)
    if entry["original"] in _INTEGERS:
        return _range(flat, out.view(f"<u{out.itemsize}").__setitem__)
    out[:] = flat
    return 0, 0


def _plane_writer(data: memoryview, entry: _Entry) -> _Writer:
    (byte_planes, bit_planes), unsigned = _planes(data, entry), np.dtype(f"u{np.dtype(entry['dtype']).itemsize}")

    def write(place: slice, block: NDArray[Any]) -> None:
        rest = block.astype(unsigned)
        rest += unsigned.type(-entry["offset"])
        for plane in byte_planes:
            plane[place], rest = rest, rest >> 8
        top = rest.astype(np.uint8)
        for bit, plane in enumerate(bit_planes):
            plane[place.start // 8 : place.stop // 8] = np.packbits(top & (1 << bit), bitorder="little")

    return write


def _read(data: memoryview, entry: _Entry, widen: bool) -> NDArray[Any]:
    count = math.prod(entry["shape"])
    if "bits" not in entry:
        array = np.frombuffer(data, entry["dtype"], count).reshape(entry["shape"])
        return array.astype(entry["original"]) if widen else array
    byte_planes, bit_planes = _planes(data, entry)
    values: NDArray[Any] = np.empty(count, entry["dtype"])
    for at in range(0, count, _BLOCK):
        block = values[at : at + _BLOCK]
        top = np.zeros(len(block), np.uint8)
        for plane in bit_planes[::-1]:
            top += top + np.unpackbits(plane[at // 8 : (at + _BLOCK) // 8], count=len(block), bitorder="little")
        block[:] = top
        for plane in byte_planes[::-1]:
            block <<= 8
            block |= plane[at : at + _BLOCK]
        block += block.dtype.type(entry["offset"])
    values.flags.writeable = False
    return (values.astype(entry["original"]) if widen else values).reshape(entry["shape"])


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)


def _range(flat: NDArray[Any], write: _Writer | None = None) -> _Range:
    """With zero in it. Each block is passed on to `write`, as unsigned, while it is still in cache.

    Read as unsigned, a negative number is huge, so one look mostly shows both ends.
    """
    low = high = 0
    if flat.dtype.kind in "iu":
        unsigned, most = flat.view(f"u{flat.itemsize}"), np.iinfo(flat.dtype).max
        for at in range(0, len(flat), _BLOCK):
            block = unsigned[place := slice(at, at + _BLOCK)]
            top = block.item(block.argmax())  # which is quicker than max
            if top > most:
                low, top = min(low, int(flat[place].min())), int(flat[place].max())
            high = max(high, top)
            if write:
                write(place, block)
    return low, high


def _guess(array: NDArray[Any]) -> _Range:
    """From both ends, where padding tends to be, and from places in between."""
    parts = (array.flat[:4096], array.flat[-4096:], array.flat[:: max(array.size // 1021, 1)])
    return _range(_flat(np.concatenate(parts)))


def _narrowest(span: _Range) -> str:
    return next(dtype for dtype in _INTEGERS if np.iinfo(dtype).min <= span[0] and span[1] <= np.iinfo(dtype).max)
