"""The framing of the sockets between processes, through both of its readers."""

import asyncio
import select
import socket
import threading

import pytest
from msgspec import Struct, msgpack

from hotseat_engine.distributed import framing


class Blob(Struct):
    data: bytes


DECODER = msgpack.Decoder(Blob)


def read_blocking(connection, count):
    return [framing.receive(connection, DECODER) for _ in range(count)]


def read_async(connection, count):
    async def read():
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            return [await framing.receive_async(reader, DECODER) for _ in range(count)]
        finally:
            writer.close()

    return asyncio.run(read())


@pytest.fixture(params=[read_blocking, read_async])
def read(request):
    return request.param


@pytest.fixture
def pair():
    sender, receiver = socket.socketpair()
    with sender, receiver:
        # With a timeout, recv returns whatever has arrived, as it does when a signal interrupts it.
        receiver.settimeout(20)
        yield sender, receiver


def test_a_frame_that_arrives_in_pieces_is_put_together(pair, read):
    sender, receiver = pair
    # This is more than the socket's buffer holds, so the reader cannot get it in one piece.
    message = Blob(bytes(range(256)) * 8192)
    frame = framing.encode(message)
    writer = threading.Thread(target=lambda: [sender.sendall(piece) for piece in (frame[:3], frame[3:9], frame[9:])])
    writer.start()
    assert read(receiver, 1) == [message]
    writer.join()


def test_frames_that_arrive_together_are_told_apart(pair, read):
    sender, receiver = pair
    messages = [Blob(b"first"), Blob(b""), Blob(b"third")]
    sender.sendall(b"".join(map(framing.encode, messages)))
    assert read(receiver, 3) == messages


def test_the_next_frame_stays_in_the_socket_where_select_sees_it(pair):
    sender, receiver = pair
    sender.sendall(framing.encode(Blob(b"x")) * 2)
    for waiting in ([receiver], []):
        framing.receive(receiver, DECODER)
        assert select.select([receiver], [], [], 0)[0] == waiting


@pytest.mark.parametrize("kept", [0, 3, 8, -1], ids=["nothing", "some of the header", "the header", "most of the body"])
def test_a_frame_that_is_cut_off_is_a_lost_connection(pair, read, kept):
    sender, receiver = pair
    sender.sendall(framing.encode(Blob(b"cut off"))[:kept])
    sender.close()
    with pytest.raises(ConnectionError, match="closed"):
        read(receiver, 1)


def test_an_oversized_frame_is_refused_by_its_header_alone(pair, read):
    sender, receiver = pair
    sender.sendall((framing.MAX_BODY_BYTES + 1).to_bytes(8, "little"))
    with pytest.raises(ConnectionError, match="too large"):
        read(receiver, 1)


def test_a_message_at_the_limit_passes_and_a_larger_one_is_not_sent(pair, read, monkeypatch):
    sender, receiver = pair
    monkeypatch.setattr(framing, "MAX_BODY_BYTES", len(msgpack.encode(Blob(b"fits"))))
    with pytest.raises(ValueError, match=r"Blob message .* too large"):
        framing.send(sender, Blob(b"fits!"))
    framing.send(sender, Blob(b"fits"))
    assert read(receiver, 1) == [Blob(b"fits")]
