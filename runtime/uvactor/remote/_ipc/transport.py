"""The Unix socket transport: one listener per export, and one connection per called name.

The kernel closes a process's sockets when it dies, so failure detection needs no heartbeat.
"""

import asyncio
import contextvars
import os
from typing import Final

from .._call import Call
from .._protocol import Termination
from .._rpc_client import RpcClient
from .._rpc_server import Export
from .._transport import ExportLostCallback, wait_until
from .connection import MAX_PAYLOAD_SIZE, ClientConnection, ServerConnection
from .directory import LISTEN_BACKLOG, SocketDirectory


class IpcTransport:
    """Implements `Transport` between the processes that share a directory."""

    max_payload_size: Final = MAX_PAYLOAD_SIZE
    _client: RpcClient
    _directory: SocketDirectory

    def __init__(self, directory_path: str | os.PathLike[str]) -> None:
        self.is_connected = False
        self._directory_path = directory_path
        self._loop = asyncio.get_running_loop()
        self._client_connections: dict[str, ClientConnection] = {}
        self._connect_tasks: set[asyncio.Task[None]] = set()
        self._servers: dict[Export, asyncio.Server] = {}
        self._server_connections: dict[Export, set[ServerConnection]] = {}
        self._lingering_connections: set[ServerConnection] = set()  # of removed exports

    @property
    def is_idle(self) -> bool:
        return not any(connection.has_unsent_data() for connection in self._get_server_connections())

    async def open(self, client: RpcClient, on_export_lost: ExportLostCallback) -> None:
        self._client = client
        self._directory = SocketDirectory(self._directory_path)
        self.is_connected = True

    async def flush(self) -> None:
        await wait_until(
            lambda: (
                not any(connection.has_unsent_data() for connection in self._client_connections.values())
                and not self._lingering_connections
            )
        )

    async def close(self) -> None:
        if not self.is_connected:
            return
        self.is_connected = False
        for export in list(self._servers):
            self._close_listener(export)
        self._directory.close()
        for connection in (*self._client_connections.values(), *self._get_server_connections()):
            connection.abort()
        if self._connect_tasks:
            await asyncio.wait(self._connect_tasks)
        await asyncio.sleep(0)  # an aborted transport closes its socket in a callback

    def send_call(self, call: Call) -> None:
        (self._client_connections.get(call.name) or self._create_connection(call.name)).send_call(call)

    def withdraw_call(self, call: Call) -> None:
        self._client_connections[call.name].withdraw_call(call)

    def is_call_buffered(self, call: Call) -> bool:
        return call.id in self._client_connections[call.name].unsent_entries

    def start_watch(self, name: str) -> None:
        if name not in self._client_connections:
            self._create_connection(name)

    def stop_watch(self, name: str) -> None:
        """Keep the connection, which later calls can use."""

    async def add_export(self, export: Export) -> None:
        if export.is_group:
            raise ValueError(f"cannot export {export.name!r} with group=True: groups require NATS")
        connections: set[ServerConnection] = set()
        listener = self._directory.create_listener(export.name)
        try:
            self._servers[export] = await self._loop.create_unix_server(
                lambda: ServerConnection(export, connections),
                sock=listener,
                backlog=LISTEN_BACKLOG,
                cleanup_socket=False,
            )
        except BaseException:
            self._directory.remove_socket(export.name)
            listener.close()
            raise
        self._server_connections[export] = connections

    async def stop_accepting(self, export: Export) -> None:
        self._close_listener(export)

    async def remove_export(self, export: Export, termination: Termination) -> None:
        for connection in list(self._server_connections.pop(export)):
            connection.send_goaway(termination, self._lingering_connections)

    def _close_listener(self, export: Export) -> None:
        export.is_accepting = False
        if server := self._servers.pop(export, None):
            self._directory.remove_socket(export.name)
            server.close()

    def _get_server_connections(self) -> list[ServerConnection]:
        connection_sets = (*self._server_connections.values(), self._lingering_connections)
        return [connection for connections in connection_sets for connection in connections]

    def _create_connection(self, name: str) -> ClientConnection:
        connection = self._client_connections[name] = ClientConnection(name, self._client, self._on_closed)
        # The connection outlives the first caller, so it must not inherit that caller's context variables.
        task = asyncio.Task(
            self._establish_connection(name, connection), loop=self._loop, context=contextvars.Context()
        )
        self._connect_tasks.add(task)
        task.add_done_callback(self._connect_tasks.discard)
        return connection

    async def _establish_connection(self, name: str, connection: ClientConnection) -> None:
        if not self.is_connected:
            return
        try:
            connected_socket = self._directory.connect_socket(name)
            await self._loop.create_unix_connection(lambda: connection, sock=connected_socket)
        except OSError as error:
            connection.fail_connect(f"cannot connect to its socket: {error.strerror}")
        if not self.is_connected:
            connection.abort()

    def _on_closed(self, name: str) -> None:
        del self._client_connections[name]
