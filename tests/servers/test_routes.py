"""Route registration and matching in an App."""

import json

import pytest

from tests.servers.wire import build_request, over_both_versions, start_http_server
from uvactor_servers import App, Response


def create_app_with_routes(*routes):
    app = App()
    for route in routes:
        method, path = route.split()
        app.route(path, method)(lambda request, route=route: Response.json([route, request.params]))
    return app


@pytest.mark.parametrize(
    ("request_line", "route", "params"),
    [
        ("GET /users/me", "GET /users/me", {}),
        ("GET /users/%6De?x", "GET /users/me", {}),
        ("GET /users/a%2Fb%20%C3%A9", "GET /users/{id}", {"id": "a/b é"}),
        ("DELETE /users/me", "DELETE /users/{name}", {"name": "me"}),
        ("GET /users/me/posts/7", "GET /users/{id}/posts/{post}", {"id": "me", "post": "7"}),
        ("GET /files/a/b.txt", "GET /files/{rest:path}", {"rest": "a/b.txt"}),
        ("GET /files/", "GET /files/{rest:path}", {"rest": ""}),
        ("GET /caf%C3%A9", "GET /café", {}),
    ],
)
@over_both_versions
async def test_most_specific_route_matches(request_line, route, params):
    app = create_app_with_routes(
        "GET /users/{id}",
        "GET /users/me",
        "DELETE /users/{name}",
        "GET /users/{id}/posts/{post}",
        "GET /files/{rest:path}",
        "GET /café",
    )
    method, target = request_line.split()
    async with start_http_server(app) as harness:
        assert json.loads((await harness.ask(build_request(target, method=method))).body) == [route, params]


@over_both_versions
async def test_unknown_path_returns_404_and_unknown_method_405():
    async with start_http_server(create_app_with_routes("GET /a/b", "PUT /a/{x}")) as harness:
        client = await harness.connect()
        for target in ("/", "/a", "/a/", "/a/b/", "/a/b/c", "/" * 10_000):
            assert (await client.ask(build_request(target))).status == 404
        assert (await client.ask(build_request("*", method="OPTIONS"))).status == 404
        response = await client.ask(build_request("/a/b", method="POST"))
        assert (response.status, response.headers["allow"]) == (405, "GET, HEAD, PUT")


@over_both_versions
async def test_each_decorator_registers_its_method():
    app = App()
    methods = ["get", "post", "put", "patch", "delete"]
    for name in methods:
        getattr(app, name)("/")(lambda request, name=name: Response(name))
    async with start_http_server(app) as harness:
        assert [
            (await harness.ask(build_request(method=name.upper()))).body.decode() for name in methods
        ] == methods


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (["users"], "starts with /"),
        (["/a?b"], "no query"),
        (["/{a}.json"], "whole segment"),
        (["/{a:int}"], "whole segment"),
        (["/{a}/{a}"], "twice"),
        (["/{a:path}/b"], "must come last"),
        (["/{a}", "/{b}"], "already has a handler"),
    ],
)
def test_invalid_route_is_rejected_at_registration(paths, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        create_app_with_routes(*(f"GET {path}" for path in paths))
