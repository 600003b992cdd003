"""Parses and serializes WebSocket frames (RFC 6455, section 5.2), with no I/O.

    first byte     FIN, three reserved bits of which the first marks a compressed message, and the opcode
    second byte    MASK, and the payload size; 126 or 127 means that the size follows in 2 or 8 bytes
    4 bytes        the masking key, in a client's frames only
    the payload

`websockets` unmasks payloads and compresses the outgoing ones. Its frame parser is not used, because that chain of
generators costs more than all other work for a small message.
"""

# Compiled by mypyc.

import zlib
from collections.abc import Callable
from struct import Struct
from typing import Any, Final, final

from websockets.exceptions import PayloadTooBig, ProtocolError
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode, apply_mask  # type: ignore[attr-defined]

CONTINUATION: Final = 0x0
TEXT: Final = 0x1
BINARY: Final = 0x2
CLOSE: Final = 0x8
PING: Final = 0x9
PONG: Final = 0xA

_FINAL_BIT: Final = 0x80
_COMPRESSED_BIT: Final = 0x40
_RESERVED_BITS: Final = 0x70
_OPCODE_BITS: Final = 0x0F
_MASK_BIT: Final = 0x80
_SIZE_BITS: Final = 0x7F
_16_BIT_SIZE_MARKER: Final = 126
_64_BIT_SIZE_MARKER: Final = 127

_MIN_HEADER_SIZE: Final = 2
_MASKING_KEY_SIZE: Final = 4
_MAX_CONTROL_PAYLOAD_SIZE: Final = 125
# From this payload size, creating a memoryview costs less than copying a slice.
_MIN_MEMORYVIEW_SIZE: Final = 8 * 1024

# A sender removes this from the end of a compressed message (RFC 7692, section 7.2.1).
_DEFLATE_SUFFIX: Final = b"\x00\x00\xff\xff"
# What can follow a DEFLATE block that has BFINAL set: parts of one empty block.
_FINAL_BLOCK_PADDINGS: Final = (b"", b"\x00", _DEFLATE_SUFFIX, b"\x00" + _DEFLATE_SUFFIX)

_apply_mask: Final[Callable[[bytes | memoryview, bytes], bytes]] = apply_mask
_pack_7_bit_header: Final = Struct("!BB").pack
_pack_16_bit_header: Final = Struct("!BBH").pack
_pack_64_bit_header: Final = Struct("!BBQ").pack


@final
class FrameParser:
    """Buffers a client's input and parses one frame on demand.

    Compressed input is therefore inflated only as fast as the application reads it.

    The unparsed input is `_data[_offset:]` followed by `_backlog`. Most reads contain only complete frames,
    which are parsed from `_data` without a copy. An incomplete frame moves to `_backlog`, which becomes
    `_data` once it has `_required_size` bytes, so the cost is linear however the input is split.
    """

    def __init__(self, compression: PerMessageDeflate | None, max_size: int) -> None:
        self.opcode = CONTINUATION  # these two describe the frame that was parsed last
        self.is_final = False
        self._compression = compression
        self._max_size = max(max_size, _MAX_CONTROL_PAYLOAD_SIZE)
        self._is_compressed = False  # the current message
        self._decompressor: Any = None
        self._data = b""
        self._offset = 0
        self._backlog = bytearray()
        self._required_size = _MIN_HEADER_SIZE

    def feed_data(self, data: bytes) -> None:
        """Append `data` to the unparsed input."""
        if len(self._data) or len(self._backlog):
            self._backlog += data
        else:
            self._data = data

    def has_input(self) -> bool:
        """Return True if `parse_frame` can make progress without more input."""
        return len(self._data) > 0 or len(self._backlog) >= self._required_size

    def get_backlog_size(self) -> int:
        """Return the number of bytes that were received while earlier input was unparsed."""
        return len(self._backlog)

    def parse_frame(self) -> bytes | None:
        """Return the payload of the next frame, and set `opcode` and `is_final`. Call this only if `has_input`.

        Returns None if the frame is incomplete. Raises `ProtocolError` if it is invalid, and `PayloadTooBig`
        if its payload exceeds `max_size` after decompression.
        """
        if not len(self._data):
            self._data = self._backlog.take_bytes()
            self._required_size = _MIN_HEADER_SIZE
        data, offset = self._data, self._offset
        if len(data) < offset + _MIN_HEADER_SIZE:
            self._defer_frame(_MIN_HEADER_SIZE)
            return None
        first_byte, second_byte = data[offset], data[offset + 1]
        self._check_header(first_byte, second_byte)

        size = second_byte & _SIZE_BITS
        size_offset = key_offset = offset + _MIN_HEADER_SIZE
        if size >= _16_BIT_SIZE_MARKER:
            key_offset += 2 if size == _16_BIT_SIZE_MARKER else 8
            if len(data) < key_offset:
                self._defer_frame(key_offset - offset)
                return None
            size = 0
            for index in range(size_offset, key_offset):
                size = size << 8 | data[index]
        opcode = first_byte & _OPCODE_BITS
        if opcode in (TEXT, BINARY):
            self._is_compressed = first_byte & _COMPRESSED_BIT != 0
        # Compression enlarges incompressible data, by less than a seventh.
        if size > (self._max_size + self._max_size // 7 + 64 if self._is_compressed else self._max_size):
            raise PayloadTooBig(size, self._max_size)

        start = key_offset + _MASKING_KEY_SIZE
        end = start + size
        if len(data) < end:
            self._defer_frame(end - offset)
            return None
        self._advance_offset(end)
        self.opcode = opcode
        self.is_final = first_byte & _FINAL_BIT != 0
        masked_payload = data[start:end] if size < _MIN_MEMORYVIEW_SIZE else memoryview(data)[start:end]
        payload = _apply_mask(masked_payload, data[key_offset:start])
        if self._compression is not None and self._is_compressed and opcode < CLOSE:
            return self._decompress_payload(self._compression, payload)
        return payload

    def _decompress_payload(self, compression: PerMessageDeflate, payload: bytes) -> bytes:
        # `compression.decode` would return empty messages forever after a block that has BFINAL set.
        decompressor = self._decompressor or zlib.decompressobj(-compression.remote_max_window_bits)
        try:
            suffix = _DEFLATE_SUFFIX if self.is_final else b""
            data: bytes = decompressor.decompress(payload + suffix, self._max_size + 1)
        except zlib.error:
            raise ProtocolError("decompression failed") from None
        if len(data) > self._max_size:
            raise PayloadTooBig(None, self._max_size)
        if decompressor.unused_data not in _FINAL_BLOCK_PADDINGS:
            raise ProtocolError("data after the final DEFLATE block")
        is_finished = self.is_final and (decompressor.eof or compression.remote_no_context_takeover)
        self._decompressor = None if is_finished else decompressor
        self._is_compressed = not self.is_final
        return data

    def _check_header(self, first_byte: int, second_byte: int) -> None:
        opcode = first_byte & _OPCODE_BITS
        if BINARY < opcode < CLOSE or opcode > PONG:
            raise ProtocolError("invalid opcode")
        if not second_byte & _MASK_BIT:
            raise ProtocolError("incorrect masking")
        may_be_compressed = self._compression is not None and opcode in (TEXT, BINARY)
        if first_byte & _RESERVED_BITS & ~(_COMPRESSED_BIT if may_be_compressed else 0):
            raise ProtocolError("reserved bits must be 0")
        if opcode >= CLOSE:
            if second_byte & _SIZE_BITS > _MAX_CONTROL_PAYLOAD_SIZE:
                raise ProtocolError("control frame too long")
            if not first_byte & _FINAL_BIT:
                raise ProtocolError("fragmented control frame")

    def _defer_frame(self, required_size: int) -> None:
        """Move the incomplete frame to the front of `_backlog`, until that has `required_size` bytes."""
        self._backlog[:0] = memoryview(self._data)[self._offset :]
        self._required_size = required_size
        self._advance_offset(len(self._data))

    def _advance_offset(self, offset: int) -> None:
        if offset < len(self._data):
            self._offset = offset
        else:
            self._data = b""
            self._offset = 0


def serialize_frame(opcode: int, payload: bytes, compression: PerMessageDeflate | None) -> bytes:
    """Return a server's final frame. Raises `ProtocolError` if `payload` is too long for a control frame."""
    first_byte = _FINAL_BIT | opcode
    if opcode >= CLOSE:
        if len(payload) > _MAX_CONTROL_PAYLOAD_SIZE:
            raise ProtocolError("control frame too long")
    elif compression is not None:
        first_byte |= _COMPRESSED_BIT
        payload = bytes(compression.encode(Frame(Opcode(opcode), payload)).data)
    size = len(payload)
    if size < _16_BIT_SIZE_MARKER:
        return _pack_7_bit_header(first_byte, size) + payload
    if size <= 0xFFFF:
        return _pack_16_bit_header(first_byte, _16_BIT_SIZE_MARKER, size) + payload
    return _pack_64_bit_header(first_byte, _64_BIT_SIZE_MARKER, size) + payload
