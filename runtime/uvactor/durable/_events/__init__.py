"""Events, from the owner of a key to its subscribers in any process.

The subscriptions of one process to one key share a *feed*, which is registered with the key's owner. The owner
sends each committed event to each feed, and repeats a delivery until it is acknowledged. A shard is handed over
only when all its deliveries are acknowledged, and its feeds go with it, so a graceful move leaves no gap. When
a shard fails over, its feeds are gone; subscribers see its `failover_count` rise, and get `SubscriptionLost`.
"""
