"""Decides when, and as which actor, the handler of each stream of one connection runs.

ngh2 limits the number of open streams, but a client can reset a stream and open another while the first
handler still runs. So the scheduler counts handlers, and a new stream waits while that count is at the limit.

An `App` handler occupies an actor. A connection spawns one for each concurrent handler and reuses idle ones,
so handlers that do not suspend all run as the same actor. An ASGI call has its own task and needs none.
"""

# Compiled by mypyc.

from typing import TYPE_CHECKING, Final, final

from uvactor import State, Terminated
from uvactor.lowlevel import Port, request_kill, request_stop

from .._errors import HTTPError
from .scheduler_async import await_handler
from .stream import Http2Stream

if TYPE_CHECKING:
    from .protocol import Http2Protocol

MAX_CONCURRENT_STREAMS: Final = 100


@final
class HandlerCounter:
    """The number of running HTTP/2 handlers of one server, which `limit_concurrency` bounds."""

    def __init__(self) -> None:
        self.count = 0


@final
class StreamScheduler:
    """The streams of one connection whose handlers are waiting to start or are running."""

    def __init__(self, protocol: Http2Protocol, server_counter: HandlerCounter) -> None:
        self.handler_count = 0
        self._protocol = protocol
        self._service = protocol.service
        self._server_counter = server_counter
        self._waiting_streams: list[Http2Stream] = []  # at most MAX_CONCURRENT_STREAMS
        self._actors: set[StreamActor] = set()
        self._idle_actors: list[StreamActor] = []

    def add_stream(self, stream: Http2Stream) -> None:
        self._waiting_streams.append(stream)

    def can_start_stream(self) -> bool:
        return len(self._waiting_streams) > 0 and self.handler_count < MAX_CONCURRENT_STREAMS

    def start_next_stream(self) -> None:
        stream = self._waiting_streams.pop(0)
        error = stream.request.error
        if error is not None:
            stream.fail_request(error)
        elif self._exceeds_concurrency_limit():
            stream.fail_request(HTTPError(503))
        else:
            stream.is_handler_counted = True
            self.handler_count += 1
            self._server_counter.count += 1
            if self._service.handler_context is None:
                self._service.handle_request(stream)
            else:
                actor = self._idle_actors.pop() if len(self._idle_actors) else self._spawn_actor()
                actor.run_stream(stream)

    def _exceeds_concurrency_limit(self) -> bool:
        limit = self._service.limit_concurrency
        if self._protocol.exceeds_concurrency_limit and self._service.count_active_connections() > limit:
            return True
        return 0 < limit <= self._server_counter.count

    def release_handler(self, stream: Http2Stream) -> None:
        """Stop counting the handler of `stream`, because it has responded or ended."""
        if stream.is_handler_counted:
            stream.is_handler_counted = False
            self.handler_count -= 1
            self._server_counter.count -= 1
            self._protocol.schedule_processing()

    def cancel_stream(self, stream: Http2Stream) -> None:
        """Drop `stream` if it has not started, and cancel its handler if that is producing a response body."""
        if stream.is_streaming:
            for actor in list(self._actors):
                if actor.stream is stream:
                    actor.kill()
        elif not stream.is_handler_counted and stream in self._waiting_streams:
            self._waiting_streams.remove(stream)

    # Actors.

    def _spawn_actor(self) -> StreamActor:
        actor = StreamActor(self)
        self._actors.add(actor)
        return actor

    def release_actor(self, actor: StreamActor) -> None:
        self._idle_actors.append(actor)

    def remove_actor(self, actor: StreamActor) -> None:
        self._actors.discard(actor)
        if actor in self._idle_actors:
            self._idle_actors.remove(actor)
        self._protocol.schedule_processing()

    def has_actors(self) -> bool:
        return len(self._actors) > 0

    def stop_idle_actors(self) -> None:
        while len(self._idle_actors):
            request_stop(self._idle_actors.pop().ref)

    def kill_actors(self) -> None:
        for actor in list(self._actors):
            actor.kill()


@final
class StreamActor:
    """An actor that runs `App` handlers, one stream at a time."""

    def __init__(self, scheduler: StreamScheduler) -> None:
        self.stream: Http2Stream | None = None
        self._scheduler = scheduler
        self._service = scheduler._service
        self._is_killed = False
        self.ref = self._service.spawn_actor()
        self._port = Port(self.ref, self._handle_stream, self._service.handler_context)
        self.ref.add_watcher(self._handle_termination)

    def run_stream(self, stream: Http2Stream) -> None:
        self.stream = stream
        self._port.deliver(stream)

    def _handle_stream(self, stream: Http2Stream) -> object:
        coroutine = self._service.handle_request(stream)
        if coroutine is not None:
            return await_handler(self, coroutine)
        self.finish_stream()
        return None

    def finish_stream(self) -> None:
        """Make this actor available for another stream, after its handler has returned."""
        stream = self.stream
        self.stream = None
        if stream is not None:
            self._scheduler.release_handler(stream)
        if not self._is_killed:
            self._scheduler.release_actor(self)

    def kill(self) -> None:
        self._is_killed = True
        request_kill(self.ref)

    def _handle_termination(self, terminated: Terminated) -> None:
        stream = self.stream
        if stream is not None:
            stream.fail_request(HTTPError(500 if terminated.state is State.FAILED else 503))
            self._scheduler.release_handler(stream)
        self._scheduler.remove_actor(self)
