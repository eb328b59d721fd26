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
import json
import math
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSION = 1
BITS_VERSION = 2
MAX_HEADER_BYTES = 1 << 24
_MAGIC = b"SBWF"
_CHECKSUM_FLAG = 1
_PREFIX = struct.Struct("<4sHHI")
_CRC = struct.Struct("<I")
_INTEGERS = ("|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8")
_DTYPES = (*_INTEGERS, "<f2", "<f4", "<f8", "|b1")
_BLOCK = 1 << 16  # This many values fit in the CPU's cache.
_MAX_AXES = 32
_MAX_BITS = 31

_Array = NDArray[Any]
_Entry = dict[str, Any]
_Range = tuple[int, int]
_Writer = Callable[[slice, _Array], None]


class FrameError(ValueError):
    """Raised for bytes that are not a whole, well-formed frame, or for a value that a frame cannot hold."""


def narrowest(values: _Array) -> np.dtype[Any]:
    """Return the smallest integer type that holds these integers."""
    return np.dtype(_narrowest(*_range(_flat(values))))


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
        file = io.BytesIO(bytes(size))  # `getvalue` returns these bytes without a copy.
        return file.getbuffer()

    _pack(arrays, metadata, checksum, bits, allocate).release()
    return file.getvalue()


def pack_buffer(
    arrays: Mapping[str, ArrayLike], metadata: Any = None, *, checksum: bool = False, bits: bool = False
) -> memoryview:
    """Return the same frame as `pack` gives, in a buffer that a server can send as it is.

    It is faster for a large frame, since numpy asks the system for huge pages and `bytes` does not.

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


def unpack(frame: bytes | bytearray | memoryview, *, widen: bool = True) -> tuple[dict[str, _Array], Any]:
    """Read a frame. Its structure and lengths are checked before any array is touched.

    Args:
        frame: What `pack` or `pack_buffer` gave.
        widen: Give copies in the sender's types. False is faster, and gives read-only arrays in the narrow types, on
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
    if version not in (VERSION, BITS_VERSION) or flags & ~_CHECKSUM_FLAG:
        raise FrameError(f"frame version {version} with flags {flags} is not supported")
    header_end = _PREFIX.size + header_bytes
    content_end = len(data) - _CRC.size * flags
    if header_end > content_end or header_bytes > MAX_HEADER_BYTES:
        raise FrameError(f"truncated or oversized header: it claims {header_bytes:,} bytes of {len(data):,}")
    try:
        header = json.loads(bytes(data[_PREFIX.size : header_end]))
        entries = header["arrays"]
        for entry in entries:
            _check(entry, version)
        starts, end = _layout(entries, header_end)
        if end > content_end:
            raise FrameError(f"truncated frame: its arrays need more than its {len(data):,} bytes")
        if end < content_end:
            raise FrameError(f"malformed frame: {content_end - end:,} bytes follow the last array")
        if flags and zlib.crc32(data[:end]) != _CRC.unpack_from(data, end)[0]:
            raise FrameError("damaged frame: the checksum does not match")
        arrays = {entry["name"]: _read(data[starts[entry["name"]] :], entry, widen) for entry in entries}
        return arrays, header["metadata"]
    except FrameError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise FrameError(f"malformed frame header: {error!r}") from None


def _pack(
    arrays: Mapping[str, ArrayLike], metadata: Any, checksum: bool, bits: bool, allocate: Callable[[int], memoryview]
) -> memoryview:
    """Return the frame, in memory from `allocate`.

    Each array's range is guessed from a sample and checked while writing, so it is read once unless the guess is wrong.
    """
    values = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in values.items():
        if not isinstance(name, str) or array.dtype.newbyteorder("<").str not in _DTYPES or array.ndim > _MAX_AXES:
            raise FrameError(
                f"array {name!r} of {array.dtype}: needs a text name, a number type and at most {_MAX_AXES} axes"
            )
    entries = [_entry(name, array, _guess_range(array), bits) for name, array in values.items()]
    while True:
        header = _header(entries, metadata, checksum)
        starts, end = _layout(entries, len(header))
        frame = allocate(end + _CRC.size * checksum)
        frame[: len(header)] = header
        position = len(header)
        needed = []
        for entry, (name, array) in zip(entries, values.items(), strict=True):
            start = starts[name]
            frame[position:start] = bytes(start - position)
            true_range = _write(frame[start:], entry, array)
            needed.append(_entry(name, array, true_range, bits))
            position = start + _size(entry)
        if needed == entries:
            break
        entries = needed
    if checksum:
        _CRC.pack_into(frame, end, zlib.crc32(frame[:end]))
    return frame


def _header(entries: list[_Entry], metadata: Any, checksum: bool) -> bytes:
    """Return the fixed prefix and the JSON header."""
    try:
        header = json.dumps({"metadata": metadata, "arrays": entries}, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise FrameError(f"metadata is not JSON: {error}") from None
    if len(header) > MAX_HEADER_BYTES:
        raise FrameError(f"the header is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
    version = BITS_VERSION if any("bits" in entry for entry in entries) else VERSION
    return _PREFIX.pack(_MAGIC, version, _CHECKSUM_FLAG * checksum, len(header)) + header


def _entry(name: str, array: _Array, span: _Range, bits: bool) -> _Entry:
    """Return the header's entry for an array whose values have this range."""
    original = array.dtype.newbyteorder("<").str
    entry: _Entry = {"name": name, "shape": array.shape, "dtype": original, "original": original}
    if original in _INTEGERS:
        low, high = span
        entry["dtype"] = _narrowest(low, high)
        needed = max((high - low).bit_length(), 1)
        if bits and needed <= _MAX_BITS and needed < _type_bits(entry):
            entry.update(bits=needed, offset=low)
    return entry


def _check(entry: _Entry, version: int) -> None:
    """Raise `ValueError` unless a received entry is well-formed."""
    name, shape, dtype, original = (entry[key] for key in ("name", "shape", "dtype", "original"))
    narrowed = dtype in _INTEGERS and original in _INTEGERS
    if not isinstance(name, str) or not (narrowed or dtype == original in _DTYPES):
        raise ValueError(f"bad name or type in {str(entry)[:100]}")
    if not isinstance(shape, list) or len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"bad shape for {name!r}")
    if "bits" in entry:
        allowed = version == BITS_VERSION and narrowed and type(entry["bits"]) is type(entry["offset"]) is int
        if not (allowed and 0 < entry["bits"] < _type_bits(entry) and np.iinfo(dtype).min <= entry["offset"] <= 0):
            raise ValueError(f"bad bits or offset for {name!r}")


def _layout(entries: list[_Entry], position: int) -> tuple[dict[str, int], int]:
    """Return where each array starts and where the last one ends, after a header that ends at `position`."""
    starts = {}
    for entry in entries:
        if entry["name"] in starts:
            raise ValueError(f"{entry['name']!r} comes twice")
        position += -position % 8
        starts[entry["name"]] = position
        position += _size(entry)
    return starts, position


def _type_bits(entry: _Entry) -> int:
    return 8 * int(np.dtype(entry["dtype"]).itemsize)


def _size(entry: _Entry) -> int:
    """Return the bytes that an array takes in the frame."""
    count: int = math.prod(entry["shape"])
    byte_planes, bit_planes = divmod(int(entry.get("bits", _type_bits(entry))), 8)
    return byte_planes * count + bit_planes * ((count + 7) // 8)


def _planes(data: memoryview, entry: _Entry) -> tuple[_Array, _Array]:
    """Return views of an array's byte planes and bit planes, with a row for each plane."""
    count = math.prod(entry["shape"])
    byte_planes, bit_planes = divmod(entry["bits"], 8)
    raw = np.frombuffer(data, np.uint8, _size(entry))
    split = byte_planes * count
    return raw[:split].reshape(byte_planes, count), raw[split:].reshape(bit_planes, (count + 7) // 8)


def _write(data: memoryview, entry: _Entry, array: _Array) -> _Range:
    """Write an array, and return the range that its values really have."""
    flat = _flat(array)
    if "bits" in entry:
        return _range(flat, _plane_writer(data, entry))
    out = np.frombuffer(data, entry["dtype"], array.size)
    if entry["original"] in _INTEGERS:
        return _range(flat, out.view(f"<u{out.itemsize}").__setitem__)
    out[:] = flat
    return 0, 0


def _plane_writer(data: memoryview, entry: _Entry) -> _Writer:
    """Return a function that writes one block of values into the planes."""
    byte_planes, bit_planes = _planes(data, entry)
    unsigned = np.dtype(f"u{_type_bits(entry) // 8}")

    def write(place: slice, block: _Array) -> None:
        rest = block.astype(unsigned)
        rest += unsigned.type(-entry["offset"])
        for plane in byte_planes:
            plane[place] = rest  # This keeps the lowest byte.
            rest = rest >> 8
        top = rest.astype(np.uint8)
        for bit, plane in enumerate(bit_planes):
            plane[place.start // 8 : place.stop // 8] = np.packbits(top & (1 << bit), bitorder="little")

    return write


def _read(data: memoryview, entry: _Entry, widen: bool) -> _Array:
    """Return the array at the start of `data`."""
    count = math.prod(entry["shape"])
    flat = _read_planes(data, entry, count) if "bits" in entry else np.frombuffer(data, entry["dtype"], count)
    if widen:
        flat = flat.astype(entry["original"])
    return flat.reshape(entry["shape"])


def _read_planes(data: memoryview, entry: _Entry, count: int) -> _Array:
    """Return the values in the planes, which are joined from the highest down."""
    byte_planes, bit_planes = _planes(data, entry)
    values: _Array = np.empty(count, entry["dtype"])
    for at in range(0, count, _BLOCK):
        block = values[at : at + _BLOCK]
        top = np.zeros(len(block), np.uint8)
        for plane in bit_planes[::-1]:
            bit = np.unpackbits(plane[at // 8 : (at + _BLOCK) // 8], count=len(block), bitorder="little")
            top += top + bit  # Adding `top` to itself shifts it left.
        block[:] = top
        for plane in byte_planes[::-1]:
            block <<= 8
            block |= plane[at : at + _BLOCK]
        block += block.dtype.type(entry["offset"])
    values.flags.writeable = False
    return values


def _flat(array: _Array) -> _Array:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)


def _range(flat: _Array, write: _Writer | None = None) -> _Range:
    """Return the smallest range that holds the values and zero.

    Each block is passed on to `write`, as unsigned, while it is still in cache. Read as unsigned, a negative number is
    huge, so the minimum is needed only for a block whose maximum is too large for the type.
    """
    low = high = 0
    if flat.dtype.kind in "iu":
        unsigned = flat.view(f"u{flat.itemsize}")
        type_max = np.iinfo(flat.dtype).max
        for at in range(0, len(flat), _BLOCK):
            place = slice(at, at + _BLOCK)
            block = unsigned[place]
            top = block.item(block.argmax())  # This is faster than `max`.
            if top > type_max:
                low = min(low, int(flat[place].min()))
                top = int(flat[place].max())
            high = max(high, top)
            if write:
                write(place, block)
    return low, high


def _guess_range(array: _Array) -> _Range:
    """Return the range of both ends, where padding tends to be, and of about a thousand values in between."""
    parts = (array.flat[:4096], array.flat[-4096:], array.flat[:: max(array.size // 1021, 1)])
    return _range(_flat(np.concatenate(parts)))


def _narrowest(low: int, high: int) -> str:
    return next(dtype for dtype in _INTEGERS if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
