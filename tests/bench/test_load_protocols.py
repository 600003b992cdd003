"""`uvactor-bench load` over TLS, WebSocket and HTTP/2, against servers from other libraries."""

import json
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

import h2.config
import h2.connection
import h2.events
import pytest
import trustme
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.bench.support import run_cli

SHORT_RUN = ("--duration=0.1", "--warmup=0", "--connections=2", "--timeout=30", "--json")


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Return a server context for 127.0.0.1, and the option that trusts its CA."""
    authority, ca_file = trustme.CA(), tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(ca_file)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context, f"--ca-file={ca_file}"


@contextmanager
def start_websocket_server(send_reply, context=None):
    def handle_connection(connection):
        with suppress(ConnectionClosed):
            for message in connection:
                send_reply(connection, message)

    with serve(handle_connection, "127.0.0.1", 0, ssl=context, max_size=None) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.socket.getsockname()[1]


@contextmanager
def start_http2_server(send_response, context=None):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                client = context.wrap_socket(self.request, server_side=True) if context else self.request
                with client:
                    self.serve_streams(client)

        def serve_streams(self, client):
            session, bodies = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False)), {}
            session.initiate_connection()
            while data := client.recv(65536):
                for event in session.receive_data(data):
                    if isinstance(event, h2.events.DataReceived):
                        bodies[event.stream_id] = bodies.get(event.stream_id, b"") + event.data
                        session.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                    elif isinstance(event, h2.events.StreamEnded):
                        send_response(session, event.stream_id, bodies.pop(event.stream_id, b""))
                client.sendall(session.data_to_send())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def send_body_size(session, stream_id, body, status="200"):
    session.send_headers(stream_id, [(":status", status)])
    session.send_data(stream_id, b"%d" % len(body), end_stream=True)


def send_fragments_after_ping(connection, message):
    connection.ping()
    connection.send([message[:10], message[10:]])


@pytest.mark.parametrize("size", [100, 300_000])
@pytest.mark.parametrize("scheme", ["ws", "wss"])
@pytest.mark.parametrize(
    "send_reply", [lambda connection, data: connection.send(data), send_fragments_after_ping]
)
def test_websocket_echoes_are_accepted_in_any_valid_framing(send_reply, scheme, size, tls):
    context, *options = tls if scheme == "wss" else [None]
    with start_websocket_server(send_reply, context) as port:
        result = run_cli("load", f"{scheme}://127.0.0.1:{port}/", f"--size={size}", *options, *SHORT_RUN)
    assert (result.exit_code, json.loads(result.stdout)["samples"] >= 2) == (0, True)


def corrupt_second_reply(connection, message):
    connection.reply_count = getattr(connection, "reply_count", 0) + 1
    connection.send(message[:-1] + bytes([message[-1] ^ (connection.reply_count == 2)]))


@pytest.mark.parametrize(
    ("send_reply", "message"),
    [
        (corrupt_second_reply, "the echo differs from the message sent"),
        (lambda connection, data: connection.send("busy"), "a text message (2x); received 'busy'"),
        (lambda connection, data: connection.close(1011), "closed with code 1011"),
    ],
)
def test_an_invalid_websocket_reply_is_reported(send_reply, message):
    with start_websocket_server(send_reply) as port:
        result = run_cli("load", f"ws://127.0.0.1:{port}/", "--size=100000", *SHORT_RUN)
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_http2_sends_concurrent_streams_with_flow_controlled_bodies(scheme, tls):
    context, *options = tls if scheme == "https" else [None]
    options += [
        "--http2",
        "--pipeline=3",
        f"--body={'x' * 70_000}",
        "--expect=70000",
        "-HConnection: keep-alive",
    ]
    with start_http2_server(send_body_size, context) as port:
        result = run_cli("load", f"{scheme}://127.0.0.1:{port}/", *options, *SHORT_RUN)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status_counts"]) == (0, {"200": report["samples"]})


@pytest.mark.parametrize(
    ("send_response", "message"),
    [
        (lambda *arguments: send_body_size(*arguments, status="503"), "status 503 with the 1-byte body '0'"),
        (lambda session, stream_id, body: session.reset_stream(stream_id, 2), "stream reset with code 2"),
    ],
)
def test_an_invalid_http2_response_is_reported(send_response, message):
    with start_http2_server(send_response) as port:
        assert message in run_cli("load", f"http://127.0.0.1:{port}/", "--http2", *SHORT_RUN).stderr


@pytest.mark.parametrize(("host", "is_trusted"), [("127.0.0.1", False), ("localhost", True)])
def test_an_untrusted_or_mismatched_certificate_is_rejected(host, is_trusted, tls):
    context, ca_option = tls
    with start_http2_server(send_body_size, context) as port:
        result = run_cli("load", f"https://{host}:{port}/", *[ca_option] * is_trusted, *SHORT_RUN)
    assert result.exit_code == 1
    assert "TLS certificate rejected" in result.stderr


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "the server does not use TLS on this port"),
        # The TLS alert no_application_protocol.
        (bytes.fromhex("15 0303 0002 02 78"), "the server rejected the HTTP version"),
    ],
)
def test_a_failed_tls_handshake_names_its_cause(reply, expected):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                while self.request.recv(65536):
                    self.request.sendall(reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            result = run_cli("load", f"https://127.0.0.1:{server.server_address[1]}/", *SHORT_RUN)
        finally:
            server.shutdown()
    assert result.exit_code == 1
    assert expected in result.stderr
