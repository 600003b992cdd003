"""The options of `listen` and `serve`."""

from typing import get_type_hints

import pytest

from tests.servers.wire import build_request, create_echo_app, echo_asgi_app, start_http_server
from uvactor_servers import Options, ServerOptions


def test_server_options_has_the_fields_and_types_of_options():
    assert get_type_hints(ServerOptions) == get_type_hints(Options)


@pytest.mark.parametrize("app", [create_echo_app(), echo_asgi_app])
async def test_headers_option_is_added_to_all_responses(app):
    async with start_http_server(app, headers=[("Server", "edge-1")]) as harness:
        for data, status in [(build_request(), 200), (b"invalid\r\n\r\n", 400)]:
            response = await harness.ask(data)
            assert (response.status, response.headers["server"]) == (status, "edge-1")


@pytest.mark.parametrize(
    "headers", ["a: b", ["ab"], [("a", 1)], [("a", "b\r\nc: d")], [("a b", "c")], [("Content-Length", "1")]]
)
def test_invalid_headers_option_is_rejected(headers):
    with pytest.raises(ValueError, match=r"^headers "):
        Options(headers=headers)


async def test_access_log_records_have_structured_fields(caplog):
    caplog.set_level("INFO", "uvactor.access")
    async with start_http_server(create_echo_app(), access_log=True) as harness:
        await harness.ask(build_request("/slow?for=0.02"))
    [record] = caplog.records
    assert (record.method, record.path, record.status) == ("GET", "/slow", 200)
    assert record.client.startswith("127.0.0.1:")
    assert record.duration >= 0.015


def test_root_path_is_absolute_and_has_no_trailing_slash():
    assert [Options(root_path=path).root_path for path in ("", "/", "/api/")] == ["", "", "/api"]
    with pytest.raises(ValueError, match="root_path must be a path such as /api"):
        Options(root_path="api")
