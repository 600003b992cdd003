"""The HTTP endpoint of the scripted server."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import repeat

import msgspec

from uvactor import ActorSystem
from uvactor_servers import App, Request, Response, serve
from uvactor_servers.scripted_model._script import BYTES_PER_TOKEN, Call, Completion, JsonObject, Reply
from uvactor_servers.scripted_model._validation import validate_request

type _Entry = str | Call | Reply | Response
type _EntryFunction = Callable[[JsonObject], _Entry | Awaitable[_Entry]]
type Script = Iterable[_Entry | _EntryFunction] | _EntryFunction


class ScriptedModel:
    """A running scripted server. `url` is its base URL, and `requests` lists the bodies that it accepted."""

    def __init__(
        self, script: Script, api_key: str | None, record: bool, max_context_tokens: int | None
    ) -> None:
        if isinstance(script, str):
            raise TypeError("script must be a list of replies or a function, not a str")
        self.url: str = ""
        self.requests: list[JsonObject] = []
        self._entries = repeat(script) if callable(script) else iter(script)
        self._api_key = api_key
        self._records_requests = record
        self._max_context_tokens = max_context_tokens
        # For each call id: the extra fields that later requests must include, in the message and in the call.
        self._required_fields: dict[str, tuple[Mapping[str, object], Mapping[str, object]]] = {}

    async def _handle_request(self, request: Request) -> Response:
        authorization = request.headers.get("authorization")
        if self._api_key and authorization != f"Bearer {self._api_key}":
            # Real servers also quote the key.
            return _create_error(f"incorrect API key: {authorization}", 401)
        data = await request.body()
        try:
            body = msgspec.json.decode(data)
            validate_request(body)
            self._validate_required_fields(body["messages"])
        except (ValueError, msgspec.DecodeError) as error:
            return _create_error(str(error))
        if self._max_context_tokens is not None and len(data) > self._max_context_tokens * BYTES_PER_TOKEN:
            message = f"the maximum context length is {self._max_context_tokens} tokens"
            return _create_error(message, code="context_length_exceeded")
        if self._records_requests:
            self.requests.append(body)

        match await self._get_next_entry(body):
            case Response() as response:
                return response
            case str(text):
                reply = Reply(text)
            case Call() as call:
                reply = Reply(calls=[call])
            case entry:
                reply = entry
        completion = Completion(reply, body["model"], len(data))
        for call, encoded_call in zip(reply.calls, completion.calls, strict=True):
            if reply.extra or call.extra:
                self._required_fields[encoded_call["id"]] = reply.extra, call.extra
        if reply.delay:
            await asyncio.sleep(reply.delay)
        if not body.get("stream"):
            return Response.json(completion.build_body())
        events = completion.generate_events(bool((body.get("stream_options") or {}).get("include_usage")))
        return Response.stream(events, headers={"content-type": "text/event-stream"})

    async def _get_next_entry(self, body: JsonObject) -> _Entry:
        item = next(self._entries, None)
        if item is None:
            return _create_error("the script has no reply left")
        entry = item(body) if callable(item) else item
        return await entry if inspect.isawaitable(entry) else entry

    def _validate_required_fields(self, messages: list[JsonObject]) -> None:
        for message in messages if self._required_fields else ():
            for call in message.get("tool_calls") or ():
                requirements = self._required_fields.get(call["id"], ({}, {}))
                for required, received in zip(requirements, (message, call), strict=True):
                    if missing := [name for name in required if received.get(name) != required[name]]:
                        raise ValueError(f"{', '.join(missing)} must be sent back with {call['id']}")


def _create_error(message: str, status: int = 400, code: str | None = None) -> Response:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return Response.json({"error": error}, status=status)


@asynccontextmanager
async def scripted_model(
    system: ActorSystem,
    script: Script,
    *,
    api_key: str | None = None,
    port: int = 0,
    record: bool = True,
    max_context_tokens: int | None = None,
) -> AsyncIterator[ScriptedModel]:
    """Serve `script` on the loopback interface. A malformed request gets a 400, as from a hosted service.

    A script is a list with one entry for each request, or one function for all requests. An entry is a str, a
    `Call`, a `Reply`, a `Response`, or a `def` or `async def` from the request body to one of those. With
    `api_key`, any other key gets a 401. With `record=False`, `requests` stays empty. A request that exceeds
    `max_context_tokens`, at four bytes for each token, gets a 400 with the code `context_length_exceeded`.
    """
    model = ScriptedModel(script, api_key, record, max_context_tokens)
    app = App()
    app.post("/v1/chat/completions")(model._handle_request)
    async with serve(system, app, port=port) as server:
        model.url = f"http://127.0.0.1:{server.port}/v1"
        yield model
