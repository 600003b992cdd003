"""The processes that share a store: who is a member, who owns each shard, and how calls reach the owner.

The store is the only authority; there is no consensus among the nodes. Three rules keep one writer per key:

1. A commit requires that its node is still a member, and that each entity has the version that it expects.
2. A node answers from memory only while its lease is valid. It renews the lease by *reading* that it is a
   member and not suspected, so an idle node writes nothing to SQLite, and a full disk doesn't stop reads.
3. A silent node is first marked as suspected, which stops it from renewing, and is removed only one lease
   later. Both sides measure durations on their own clocks, so clocks need not agree. A process that has
   provably exited is removed at once.

    presence.py     heartbeats: file locks for SQLite, a counter column for PostgreSQL
    membership.py   the view, the lease, and the eviction of failed nodes
    placement.py    taking shards, and handing them over to balance the nodes or to leave
    protocol.py     the messages between nodes
    peers.py        sending them, on the RPC layer of `uvactor.remote`
    endpoint.py     receiving them
    router.py       a call's way to the owner, and its timeout; router_async.py has the retries
"""
