"""The entities that this process owns: their actors, transactions, commits and alarms.

A call goes from `host.py` to the key's actor (`actor.py`), which runs the method inside a transaction of its
`Activation`. A transaction that changed something is merged into the activation's open `Write`, and the call
is attached to that write. The actor then takes its next call. The `Committer` stores the open writes of all
activations in one database transaction, and only then delivers their calls and events: the *output gate*.
"""
