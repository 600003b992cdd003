"""The subjects and control messages of the NATS transport.

    uvactor.call.NAME      A call, delivered to one export. Its reply subject is SENDER.ID.
    uvactor.cancel.NAME    The reply subject of a call to cancel.
    uvactor.probe.NAME     A SENDER. Every export of the name replies with an `ExportStatus`.
    uvactor.node.NODE      A SENDER. The node replies with a `NodeStatus`.
    uvactor.held.NAME      An `ExportStatus`, which announces a claim on the name to other exporting nodes.
    uvactor.nodes          A `ClaimCount`, which each exporting node publishes periodically.
    uvactor.ended.NAME     A `Termination`.

SENDER is the inbox of a calling node, and NODE is the id of an exporting node. No node publishes an empty
reply, so an empty reply is the broker's "no responders" status.
"""

from typing import Final

import msgspec

CALL_PREFIX: Final = "uvactor.call."
CANCEL_PREFIX: Final = "uvactor.cancel."
NAME_PROBE_PREFIX: Final = "uvactor.probe."
NODE_PROBE_PREFIX: Final = "uvactor.node."
CLAIM_PREFIX: Final = "uvactor.held."
CLAIM_COUNT_SUBJECT: Final = "uvactor.nodes"
TERMINATION_PREFIX: Final = "uvactor.ended."

HEARTBEATS_PER_DEAD_AFTER: Final = 10
# The other three heartbeats of `dead_after` allow for a probe's round trip and for late timers.
MAX_MISSED_HEARTBEATS: Final = 7


class ExportStatus(msgspec.Struct):
    """Confirms that an export is alive."""

    export_id: str = msgspec.field(name="identity")
    is_group: bool = msgspec.field(name="group")
    is_established: bool = msgspec.field(name="established")  # False while it checks that the name is free
    lag: float = 0.0  # as in `NodeStatus`
    pending_ids: list[int] = msgspec.field(name="held", default=[])  # the prober's calls to this export
    node_id: str = ""
    termination_count: int = 0  # as in `NodeStatus`
    claim_count: int = 0  # in an announcement, its sequence number


class NodeStatus(msgspec.Struct):
    """Confirms that an exporting node is alive."""

    node_id: str
    lag: float  # seconds by which its event loop is behind the broker
    termination_count: int  # the sequence number of its last `Termination`
    pending_ids: list[int]  # the prober's calls that it has received and not answered


class ClaimCount(msgspec.Struct):
    """The number of claims that a node has announced, by which others detect that they missed one."""

    node_id: str
    claim_count: int
