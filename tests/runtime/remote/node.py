"""A node that tests can kill or suspend: `python -m tests.runtime.remote.node ADDRESS NAME [--group]`."""

import os
import sys
import time

import uvactor
from uvactor.remote import connect
from uvactor.remote.lowlevel import connect_ipc


class Worker(uvactor.Actor):
    def __init__(self):
        self.numbers = []

    def receive(self, message):
        match message:
            case int(number) | [int(number), bytes()]:
                self.numbers.append(number)
                return number
            case "numbers":
                return self.numbers
            case "pid":
                return os.getpid()
            case "defer":
                print("deferred", flush=True)
                return self.context.defer_reply()
            case "stop":
                return self.context.stop()
            case ["block", seconds]:
                time.sleep(seconds)
                return "unblocked"
        raise ValueError(message)


async def run_node(address, name, *flags):
    async with (
        uvactor.ActorSystem() as system,
        connect_ipc(system, address)
        if address.startswith("/")
        else connect(system, address, dead_after=1.5, dont_randomize=True) as cluster,
    ):
        worker = system.spawn(Worker)
        await cluster.export(worker, name, message=object, group="--group" in flags)
        print("ready", flush=True)
        await worker.result(timeout=120)


if __name__ == "__main__":
    uvactor.run(run_node(*sys.argv[1:]))
