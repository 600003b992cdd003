"""The WebSocket frame parser and serializer, compared with those of the websockets library."""

import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import PayloadTooBig, ProtocolError
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode
from websockets.streams import StreamReader

from uvactor_servers._websocket.frames import FrameParser, serialize_frame

MAX_SIZE = 70_000
BOUNDARY_SIZES = [0, 1, 125, 126, 127, 8191, 8192, 65_535, 65_536, MAX_SIZE]
DATA_OPCODES = [Opcode.TEXT, Opcode.BINARY]


def create_compression(is_enabled):
    return PerMessageDeflate(False, False, 12, 12) if is_enabled else None


def parse_frames(parser, max_count=1000):
    frames = []
    while parser.has_input() and len(frames) < max_count:
        if (payload := parser.parse_frame()) is not None:
            frames.append(Frame(Opcode(parser.opcode), payload, parser.is_final))
    return frames


def parse_with_library(data, compression):
    reader = StreamReader()
    reader.feed_data(data)
    extensions = [compression] if compression else []
    with pytest.raises(StopIteration) as stop:
        next(Frame.parse(reader.read_exact, mask=True, extensions=extensions))
    return stop.value.value


@st.composite
def generate_message_frames(draw):
    """Return the fragments of one message, each of which a ping may follow."""
    sizes = draw(st.lists(st.sampled_from(BOUNDARY_SIZES[:-1]), min_size=1, max_size=3))
    frames = []
    for index, size in enumerate(sizes):
        opcode = Opcode.CONT if index else draw(st.sampled_from(DATA_OPCODES))
        frames.append(Frame(opcode, random.Random(size).randbytes(size), index == len(sizes) - 1))
        frames += [Frame(Opcode.PING, data) for data in draw(st.lists(st.binary(max_size=125), max_size=1))]
    return frames


@given(
    messages=st.lists(generate_message_frames(), max_size=3),
    reads=st.lists(st.tuples(st.integers(0, 16) | st.integers(0, MAX_SIZE), st.integers(0, 2))),
    is_compressed=st.booleans(),
)
def test_frames_are_independent_of_read_boundaries_and_backpressure(messages, reads, is_compressed):
    expected = [frame for message in messages for frame in message]
    extensions = [create_compression(True)] if is_compressed else []
    data = b"".join(frame.serialize(mask=True, extensions=extensions) for frame in expected)
    parser = FrameParser(create_compression(is_compressed), MAX_SIZE)
    frames = []
    for read_size, max_frame_count in reads:
        parser.feed_data(data[:read_size])
        data = data[read_size:]
        frames += parse_frames(parser, max_frame_count)
    parser.feed_data(data)
    assert frames + parse_frames(parser) == expected
    assert parser.get_backlog_size() == 0


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("size_and_key", [b"\x00", b"\x80key!", b"\xfe\x00\x7ekey!"])
def test_every_first_byte_is_validated_as_by_the_library(size_and_key, is_compressed):
    payload = b"key!" * 31 + b"ke" if size_and_key[0] == 0xFE else b""  # 126 zero bytes, masked
    for first_byte in range(256):
        data = bytes([first_byte]) + size_and_key + payload
        parser = FrameParser(create_compression(is_compressed), MAX_SIZE)
        parser.feed_data(data)
        try:
            expected = parse_with_library(data, create_compression(is_compressed))
        except ProtocolError:
            with pytest.raises(ProtocolError):
                parser.parse_frame()
        else:
            assert parse_frames(parser) == [expected]


@pytest.mark.parametrize("size", [MAX_SIZE + 1, 2**63, 2**64 - 1])
def test_oversized_frame_is_rejected_before_its_payload_arrives(size):
    parser = FrameParser(None, MAX_SIZE)
    parser.feed_data(b"\x82\xff" + size.to_bytes(8))
    with pytest.raises(PayloadTooBig):
        parser.parse_frame()


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("size", BOUNDARY_SIZES)
def test_serialized_frame_equals_that_of_the_library(size, is_compressed):
    payload = random.Random(size).randbytes(size)
    extensions = [create_compression(True)] if is_compressed else []
    expected = Frame(Opcode.BINARY, payload).serialize(mask=False, extensions=extensions)
    assert serialize_frame(Opcode.BINARY.value, payload, create_compression(is_compressed)) == expected


def build_compressed_frame(payload):
    return b"\xc2\xff" + len(payload).to_bytes(8) + bytes(4) + payload


@pytest.mark.parametrize("padding", [b"", b"\x00"])
def test_messages_that_end_with_a_final_deflate_block_are_all_decompressed(padding):
    parser = FrameParser(create_compression(True), MAX_SIZE)
    parser.feed_data(build_compressed_frame(zlib.compress(b"Hello", wbits=-12) + padding) * 3)
    assert [frame.data for frame in parse_frames(parser)] == [b"Hello"] * 3


def test_data_after_a_final_deflate_block_is_rejected():
    parser = FrameParser(create_compression(True), MAX_SIZE)
    parser.feed_data(build_compressed_frame(zlib.compress(b"Hello", wbits=-12) * 2))
    with pytest.raises(ProtocolError, match="after the final DEFLATE block"):
        parser.parse_frame()


def test_size_limit_applies_after_decompression():
    parser, extensions = FrameParser(create_compression(True), MAX_SIZE), [create_compression(True)]
    incompressible = Frame(Opcode.BINARY, random.Random(0).randbytes(MAX_SIZE))
    parser.feed_data(incompressible.serialize(mask=True, extensions=extensions))
    assert parse_frames(parser) == [incompressible]
    parser.feed_data(Frame(Opcode.BINARY, bytes(MAX_SIZE + 1)).serialize(mask=True, extensions=extensions))
    with pytest.raises(PayloadTooBig):
        parser.parse_frame()
