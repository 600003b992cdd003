"""When a call expires and which probes are sent, on a clock that the test advances."""

from types import SimpleNamespace

import pytest
from msgspec.msgpack import encode

from uvactor.remote._nats.failure_detector import FailureDetector
from uvactor.remote._nats.protocol import MAX_MISSED_HEARTBEATS, ExportStatus, NodeStatus


class Simulation:
    """A failure detector with one written call per name, all to one node. The first call has id 1."""

    def __init__(self, name_count=1):
        self.clock = SimpleNamespace(tick=0, interval=1.0)
        self.calls = {
            number: SimpleNamespace(id=number, confirmed_tick=0) for number in range(1, name_count + 1)
        }
        self.errors = []
        self.probes = []
        client = SimpleNamespace(
            pending_calls=self.calls,
            windows={
                str(number): SimpleNamespace(name=str(number), in_flight_calls={number: call})
                for number, call in self.calls.items()
            },
            fail_call=lambda call, error: self.errors.append(error),
        )
        send_queue = SimpleNamespace(
            add_publication=lambda key, publication: self.probes.append(publication),
            withdraw_publication=lambda key: False,
        )
        self.detector = FailureDetector(client, send_queue, self.clock, "sender", "status")

    def advance_tick(self, is_responsive=True, lag=0.0, pending_ids=()):
        self.clock.tick += 1
        self.probes.clear()
        self.detector.check_liveness()
        for subject, _, reply_subject in self.probes if is_responsive else ():
            if subject == "uvactor.node.node":
                status = NodeStatus("node", lag, 0, list(pending_ids))
                self.detector.on_node_status(reply_subject, encode(status), "")
            else:
                status = ExportStatus("export", False, True, lag, list(pending_ids), "node")
                self.detector.on_export_status(reply_subject, encode(status), "")


def get_expiry_tick(get_status):
    """Return the tick at which a call expires, if the node replies with `get_status(tick)`."""
    simulation = Simulation()
    while not simulation.errors:
        simulation.advance_tick(**get_status(simulation.clock.tick + 1))
    return simulation.clock.tick


@pytest.mark.parametrize("status", [{"is_responsive": False}, {}, {"pending_ids": [2]}])
def test_unconfirmed_call_expires(status):
    assert get_expiry_tick(lambda tick: status) == MAX_MISSED_HEARTBEATS


def test_call_does_not_expire_while_it_is_pending():
    assert (
        get_expiry_tick(lambda tick: {"pending_ids": [1]} if tick <= 50 else {}) == 50 + MAX_MISSED_HEARTBEATS
    )


def test_node_that_has_just_caught_up_gets_time_for_its_replies():
    assert get_expiry_tick(lambda tick: {"lag": tick if tick <= 50 else 0}) == 50 + MAX_MISSED_HEARTBEATS


def test_lag_of_a_dead_node_expires():
    expiry_tick = get_expiry_tick(lambda tick: {"lag": 1000} if tick == 2 else {"is_responsive": False})
    assert expiry_tick == 2 + MAX_MISSED_HEARTBEATS


@pytest.mark.parametrize(
    "status", [{"pending_ids": range(1, 51)}, {"lag": 100.0}], ids=["pending", "lagging"]
)
def test_slow_calls_to_many_names_need_one_probe_per_node(status):
    simulation = Simulation(name_count=50)
    for _ in range(20):
        simulation.advance_tick(**status)
    assert (len(simulation.probes), simulation.errors) == (1, [])
