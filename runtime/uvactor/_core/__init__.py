"""The actor runtime's core: messaging, execution and supervision.

These modules refer to each other's types, so they form one unit, but their run-time imports have no cycle.
The rest of the package imports them, never the reverse. A module `x_async.py` holds the coroutines of the
compiled module `x.py`, because coroutines compiled by mypyc are not native coroutines: they have no frames,
and `inspect` does not recognize them.

Theory of operation
-------------------
An actor is a `Cell`: a mailbox, an instance of the user's class, and the state machine in
`supervision/states.py`. It has no event loop callback, queue or running Task of its own. One `Dispatcher`
per event loop holds a run queue of the cells that have work, and runs one message of each in rotation until
its time slice expires.

    Ref.tell ---------------> Cell.enqueue_message -> run queue -> Cell.run_next_message
    Ref.ask, Port.deliver --> Cell.run_inline_or_enqueue --+              |
                                                 if idle   v              v
                                                          Cell.handle_message
                                                   def handler |   | async def handler
                                                               |   HandlerTask
                                                               v   v
                                                          Cell.finish_call -> reply, or failure policy

All of this runs on the event loop's thread, and no transition suspends, so there are no locks. User code is
called from three kinds of places. Handlers, factories, `on_start` and `on_stop` go through `Cell.call`, which
turns any exception into an outcome. Hooks and watchers go through `SystemState.call_hook`, and log handlers
through `SystemState.write_log`; neither lets an exception out. An exception that interrupts the runtime itself,
as one from a signal handler can, fails the whole system, and `supervision/recovery.py` completes the
interrupted transition so that the system can shut down.

Glossary
--------
call           One invocation of user code as an actor: its factory, `on_start`, a handler or `on_stop`. A
               function actor is a single call.
caller         The code that waits for an actor in `ask`, `send`, `result`, `stop` or `kill`.
cell           The runtime's state for one actor. It outlives each instance, and a `Ref` points to it.
dead letter    A message that was accepted but will never be handled.
exit reason    Why the current instance is terminating. Setting one starts the termination.
handler task   The `asyncio.Task` that is current while an actor's coroutines run.
inline         On the caller's stack, without passing through the run queue.
instance       One object made by the actor's factory. A restart replaces it.
origin         What is stored next to a message in the mailbox: None, the sender's `Cell`, a
               `MessageContext`, the `Waiter` of an ask, or a `Port`.
phase, status  The two state variables of a cell; see `supervision/states.py`.
scope node     A node of the supervision tree: the actors of one `async with` scope, or one actor's children.
time slice     The time, about 1 ms, for which actors may run before the event loop polls for I/O again.
waiter         One pending `ask`, `send`, `result`, `stop` or `kill`.
"""
