"""`tell_threadsafe` from signal handlers, on the loop's own thread, and after the system has exited."""

import asyncio
import signal

from tests.runtime.support import RecordingSystem, Worker, on_both_loops

pytestmark = on_both_loops


async def test_a_later_tell_on_the_same_thread_does_not_overtake_it():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        ref.tell_threadsafe(1)
        ref.tell(2)
        ref.tell_threadsafe(3)
        await ref.ask(4)
    assert received == [1, 2, 3, 4]


async def test_a_signal_handler_may_interrupt_the_delivery_of_other_messages():
    def send_numbers():
        for number in range(5000):
            ref.tell_threadsafe(number)

    def send_from_signal_handler(*_):
        signal_count.append(1)
        ref.tell_threadsafe("signal")

    received, signal_count = [], []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        previous_handler = signal.signal(signal.SIGVTALRM, send_from_signal_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
        try:
            await asyncio.to_thread(send_numbers)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous_handler)
    assert [message for message in received if message != "signal"] == list(range(5000))
    assert received.count("signal") == len(signal_count)


async def test_a_message_after_the_exit_is_a_dead_letter_before_the_call_returns():
    def send_late_message():
        ref.tell_threadsafe("late")
        return list(system.dead_messages)

    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
    assert await asyncio.to_thread(send_late_message) == ["late"]
