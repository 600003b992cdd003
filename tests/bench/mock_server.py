"""A server with configurable delays and faults: `mock_server.py echo|http PORT [NAME=VALUE ...]`.

It accepts requests without a body. `GET /stats` returns its connection and request counts, and
`GET /paths` the paths requested. The settings
`ignore`, `crash`, `drop`, `stall`, `slow` and `corrupt` give the number of the request that is affected.
"""

import asyncio
import json
import os
import sys
import time

MODE, PORT, *settings = sys.argv[1:]
SETTINGS = dict(setting.split("=", 1) for setting in settings)
REPLIES = {
    "plain": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    "500": b"HTTP/1.1 500 Oops\r\nContent-Length: 2\r\n\r\nok",
    "307": b"HTTP/1.1 307 Temporary Redirect\r\nLocation: /a\r\nContent-Length: 0\r\n\r\n",
    "404": b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
    "other-body": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nno",
    "short-body": b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\no",
    "garbage": b"hello there\r\n\r\n",
    "twice": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok" * 2,
    "trailing": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokH",
    "chunked": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
    "early-hints": b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    "head": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n",
    "close": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok",
    "until-close": b"HTTP/1.0 200 OK\r\n\r\nok",
    "truncated-close": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\nConnection: close\r\n\r\nok",
}
stats = {"connections": 0, "requests": 0}
paths = set()


def get_setting(name):
    return float(SETTINGS.get(name, 0))


class MockProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        stats["connections"] += 1
        self.connection_number = stats["connections"]
        self.transport = transport
        self.received = self.first_message = b""
        self.first_reply_time = time.monotonic() + get_setting("first_reply_delay")
        self.pending_replies = []

    def data_received(self, data):
        if MODE == "echo":
            self.first_message = self.first_message or data
            self.send_reply(self.first_message if "stale" in SETTINGS else data)
            return
        *requests, self.received = (self.received + data).split(b"\r\n\r\n")
        for request in requests:
            if request.startswith((b"GET /stats ", b"GET /paths ")):
                body = json.dumps(stats if b"/stats" in request else sorted(paths)).encode()
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            else:
                paths.update(path.decode() for path in request.split()[1:2])
                self.send_reply(REPLIES[SETTINGS.get("reply", "plain")])

    def send_reply(self, reply):
        stats["requests"] += 1
        count = stats["requests"]
        if self.connection_number == get_setting("unresponsive_connection") or count == get_setting("ignore"):
            return
        if count == get_setting("crash"):
            print(f"fatal error in {__file__}", flush=True)
            os._exit(3)
        if count == get_setting("drop"):
            self.transport.close()
            return
        if count == get_setting("stall"):
            time.sleep(0.5)
        if count == get_setting("corrupt"):
            reply = reply[:-1] + bytes([reply[-1] ^ 1]) if MODE == "echo" else REPLIES["500"]
        cpu_deadline = time.process_time() + get_setting("cpu")
        while time.process_time() < cpu_deadline:
            pass
        delay = max(
            0.6 if count == get_setting("slow") else get_setting("delay"),
            self.first_reply_time - time.monotonic(),
        )
        self.pending_replies.append(reply)
        if len(self.pending_replies) > 1:
            return
        if delay > 0:
            asyncio.get_running_loop().call_later(delay, self.flush_replies)
        else:
            self.flush_replies()

    def flush_replies(self):
        if not self.transport.is_closing():
            self.transport.write(b"".join(self.pending_replies))
        self.pending_replies.clear()
        if SETTINGS.get("reply", "").endswith("close"):
            self.transport.close()


async def main():
    server = await asyncio.get_running_loop().create_server(
        MockProtocol, "127.0.0.1", int(PORT), backlog=1024
    )
    if "pids" in SETTINGS:
        with open(SETTINGS["pids"], "a") as pids:
            print(os.getpid(), file=pids)
    await server.serve_forever()


asyncio.run(main())
