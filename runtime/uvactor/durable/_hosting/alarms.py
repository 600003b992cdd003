"""Fires the alarms of this node's shards. Pending alarms are only in the store, never in memory."""

import asyncio
import logging
from contextlib import suppress
from typing import Final

from uvactor import ActorError

from .._call import FIRE_ALARM, REDIRECTED, RETURNED, Call
from .._encoding.tagged import decode_exception
from .._keys import compute_shard_index
from .._store.database import Access, Database
from .._store.records import AlarmRow, postpone_alarm, read_owned_alarms
from .host import Host

logger: Final = logging.getLogger("uvactor.durable")

_PAGE_SIZE: Final = 1000
_MAX_IN_FLIGHT: Final = 5000
_BACKLOG_READ_INTERVAL_MS: Final = 10
_REREAD_ROWS_PER_MS: Final = 10
_REDIRECT_DELAY: Final = 0.1
_STORE_FAILURE_DELAY: Final = 5.0
_MIN_BACKOFF_MS: Final = 1000
_MAX_BACKOFF_MS: Final = 300_000


class AlarmScheduler:
    """Sleeps until the earliest alarm is due, and reads the store at least every `max_interval_ms`."""

    def __init__(self, database: Database, host: Host, max_interval_ms: int) -> None:
        self._database = database
        self._host = host
        self._max_interval_ms = max_interval_ms
        self._next_read_at = 0
        self._is_rescheduled = asyncio.Event()
        self._in_flight: set[tuple[str, str, str]] = set()
        self._has_backlog = False  # the last read left due alarms that it could not start

    def schedule_read(self, due_at: int) -> None:
        """Look for due alarms no later than at the Unix time `due_at`, in milliseconds."""
        if due_at < self._next_read_at:
            self._next_read_at = due_at
            self._is_rescheduled.set()

    def _schedule_backlog_read(self) -> None:
        """Read again soon. Each read repeats the alarms in flight, so the interval grows with their number."""
        interval_ms = _BACKLOG_READ_INTERVAL_MS + len(self._in_flight) // _REREAD_ROWS_PER_MS
        self.schedule_read(self._host.get_time_ms() + interval_ms)

    async def run(self) -> None:
        """Fire alarms until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                while (delay_ms := self._next_read_at - self._host.get_time_ms()) > 0:
                    self._is_rescheduled.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(delay_ms / 1000):
                            await self._is_rescheduled.wait()
                try:
                    await self._start_due_alarms(tasks)
                except ActorError as error:
                    logger.error("the alarms can't be read: %s", error)
                    self.schedule_read(self._host.get_time_ms() + _MIN_BACKOFF_MS)

    async def _start_due_alarms(self, tasks: asyncio.TaskGroup) -> None:
        future_start = self._host.get_time_ms() + 1
        future_end = self._next_read_at = future_start + self._max_interval_ms
        limit = min(len(self._in_flight) + _PAGE_SIZE, _MAX_IN_FLIGHT)
        for alarm in await self._read_alarms(future_start, future_end, 1):
            self.schedule_read(alarm.due_at)
        due_alarms = await self._read_alarms(0, future_start, limit)
        new_alarms = [alarm for alarm in due_alarms if alarm[:3] not in self._in_flight]
        del new_alarms[_MAX_IN_FLIGHT - len(self._in_flight) :]
        self._has_backlog = len(due_alarms) == limit or len(new_alarms) < len(due_alarms)
        if new_alarms and len(due_alarms) == limit:
            self._schedule_backlog_read()
        for alarm in new_alarms:
            self._in_flight.add(alarm[:3])
            tasks.create_task(self._fire_alarm(alarm))

    async def _read_alarms(self, start: int, end: int, limit: int) -> list[AlarmRow]:
        return await self._database.run(
            Access.READ, read_owned_alarms, self._host.lease.node_id, start, end, limit
        )

    async def _fire_alarm(self, alarm: AlarmRow) -> None:
        call = Call(FIRE_ALARM, alarm.type_name, alarm.key, compute_shard_index(alarm.key), alarm.name, b"")
        call.future = self._host.loop.create_future()
        if (shard := self._host.find_shard(call)) and self._host.get_activation(shard, call).ref.try_tell(
            call
        ):
            await call.future
        if call.status == REDIRECTED:
            await asyncio.sleep(_REDIRECT_DELAY)
        elif call.status != RETURNED:
            await self._postpone_alarm(alarm, decode_exception(call.result))
        self._in_flight.remove(alarm[:3])
        if self._has_backlog or call.status != RETURNED:
            self._schedule_backlog_read()

    async def _postpone_alarm(self, alarm: AlarmRow, error: Exception) -> None:
        backoff_ms = min(_MIN_BACKOFF_MS << min(alarm.failure_count, 20), _MAX_BACKOFF_MS)
        logger.error(
            "alarm %r of %s %r failed (attempt %d), and is retried in %d s",
            *(alarm.name, alarm.type_name, alarm.key, alarm.failure_count + 1, backoff_ms // 1000),
            exc_info=error,
        )
        try:
            await self._database.run(
                Access.WRITE, postpone_alarm, alarm, self._host.get_time_ms() + backoff_ms
            )
        except ActorError:  # it stays due, so back off in memory
            await asyncio.sleep(max(backoff_ms / 1000, _STORE_FAILURE_DELAY))
