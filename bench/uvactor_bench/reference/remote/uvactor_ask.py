"""An ask through `uvactor.remote`."""

from uvactor import ActorSystem
from uvactor.remote import connect

from ..actors.def_handlers import Counter
from .load import ReadyCallback, measure_call_rate, run_over_nats


async def run_callee(url: str, signal_ready: ReadyCallback) -> None:
    async with ActorSystem() as system, connect(system, url) as cluster:
        counter = system.spawn(Counter)
        await cluster.export(counter, "counter", message=int)
        signal_ready()
        await counter.result()


async def run_caller(url: str) -> None:
    async with ActorSystem() as system, connect(system, url) as cluster:
        counter = cluster.ref("counter", reply=int)
        await measure_call_rate(lambda: counter.ask(1))


if __name__ == "__main__":
    run_over_nats(run_callee, run_caller)
