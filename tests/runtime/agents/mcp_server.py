"""An MCP server for the tests. As a script, it serves on standard input and output."""

import asyncio
import json
import os
import subprocess
import time

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

# A duplicate of standard output, taken before the SDK redirects the original away from the protocol stream.
PROTOCOL_DESCRIPTOR = os.dup(1) if __name__ == "__main__" else None


def create_server():
    server = MCPServer("test", log_level="WARNING")

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool(name="calculator")
    def raise_error() -> str:
        raise ToolError("out of stock")

    @server.tool()
    def take_screenshot():
        return ["The screen:", Image(data=b"\x89PNG\r\n\x1a\n", format="png")]

    @server.tool()
    def get_environment() -> str:
        return json.dumps(dict(os.environ))

    @server.tool()
    def start_child() -> str:
        child = subprocess.Popen(["sleep", "100"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        return f"{os.getpid()} {child.pid}"

    @server.tool()
    def print_noise() -> str:
        os.write(PROTOCOL_DESCRIPTOR, b"not JSON \xff\n")
        os.write(2, b"log line\n" * 50_000)
        return "printed"

    @server.tool()
    def exit_process() -> str:
        os.write(2, b"fatal error")
        os._exit(1)

    @server.tool()
    async def block_loop() -> str:
        time.sleep(100)

    @server.tool()
    async def wait_forever() -> str:
        await asyncio.Event().wait()

    return server


if __name__ == "__main__":
    create_server().run()
