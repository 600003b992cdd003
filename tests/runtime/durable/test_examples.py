"""The examples work as their docstrings say, on two workers and through `kill -9`."""

import asyncio
import random
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.runtime.durable.support import TIMEOUT, Store

EXAMPLES = Path(__file__).parents[3] / "examples" / "entities"


@asynccontextmanager
async def start_service(name, directory):
    """Yield a client of `uvactor http NAME:app --workers 2`. All its processes are killed afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", "from uvactor_servers.cli import main; main()", "http", f"{name}:app"]
    options = ["--app-dir", EXAMPLES, "--workers", "2", "--port", str(port)]
    with subprocess.Popen([*command, *options], cwd=directory, stderr=subprocess.PIPE, text=True) as server:
        try:
            await asyncio.to_thread(next, (line for line in server.stderr if "Listening on" in line), None)
            limits = httpx.Limits(max_keepalive_connections=0)  # so that requests reach both workers
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", limits=limits, timeout=TIMEOUT
            ) as client:
                yield client
        finally:
            for process in (psutil.Process(server.pid), *psutil.Process(server.pid).children()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


async def test_the_counter_counts_across_workers_and_kills(tmp_path):
    for expected_counts in (range(1, 21), range(21, 41)):
        async with start_service("counter", tmp_path) as client:
            responses = await asyncio.gather(*(client.post("/counters/home") for _ in expected_counts))
            assert sorted(response.json()["count"] for response in responses) == list(expected_counts)


async def test_two_services_share_the_counters_in_postgres(tmp_path, postgres_store, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres_store.location)
    monkeypatch.setenv("NATS_URL", postgres_store.nats_url)
    async with start_service("cluster", tmp_path) as first, start_service("cluster", tmp_path) as second:
        counts = [(await client.post("/counters/home")).json()["count"] for client in (first, second, first)]
    assert counts == [1, 2, 3]


async def test_an_auction_takes_rising_bids_and_closes_after_downtime(tmp_path):
    bid = {"bidder": "first", "amount": 5}
    async with start_service("auction", tmp_path) as client:
        assert (await client.put("/auctions/lot-7", json=3600)).json()["status"] == "open"
        for _ in range(2):
            response = await client.post("/auctions/lot-7/bids", json=bid, headers={"Idempotency-Key": "1"})
            assert response.json()["highest_bid"] == bid
        assert (await client.post("/auctions/lot-7/bids", json=bid)).status_code == 409
        assert (await client.post("/auctions/lot-7/bids", json={"amount": "9"})).status_code == 400
    await Store(str(tmp_path / "auctions.db")).run_sql("UPDATE uvactor_alarms SET due_at = 0")
    async with start_service("auction", tmp_path) as client, asyncio.timeout(TIMEOUT):
        while (state := (await client.get("/auctions/lot-7")).json())["status"] == "open":
            await asyncio.sleep(0.01)
        assert state == {"highest_bid": bid, "status": "closed"}


def test_the_transfer_example_runs(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / "transfer.py"], cwd=tmp_path, text=True)
    assert output == "transfer: completed\nchecking: 70\nsavings: 30\n"


TRANSFERRING_PROGRAM = """
import asyncio, random, uuid, uvactor
from transfer import Account, Transfer
from uvactor.durable import open_entities

async def main():
    async with uvactor.ActorSystem() as system, open_entities(system, [Account, Transfer], store="bank.db") as entities:
        for key in "abc":
            await entities.get_proxy(Account, key, idempotency_key="opening").deposit(100)
        while True:
            await entities.get_proxy(Transfer, uuid.uuid4().hex).start_transfer(*random.sample("abc", 2), 40)
            print(flush=True)

uvactor.run(main())
"""


async def test_transfers_conserve_money_through_kills(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES))
    monkeypatch.syspath_prepend(EXAMPLES)
    from transfer import Account, Transfer

    for transfer_count in random.Random(1).sample(range(10, 60), 3):
        with subprocess.Popen(
            [sys.executable, "-c", TRANSFERRING_PROGRAM], cwd=tmp_path, stdout=subprocess.PIPE
        ) as process:
            assert len(process.stdout.read(transfer_count)) == transfer_count
            process.kill()
    store = Store(str(tmp_path / "bank.db"))
    async with store.open_node(Account, Transfer) as entities, asyncio.timeout(TIMEOUT):
        while await store.run_sql("SELECT 1 FROM uvactor_alarms"):
            await asyncio.sleep(0.02)
        assert sum([await entities.get_proxy(Account, key).get_balance() for key in "abc"]) == 300
