"""A transfer between two accounts that survives a crash at any point. Run it with: python transfer.py

The transfer is an entity. Its alarm fires until both steps are confirmed, and an idempotency key makes each
step count once, however often it is repeated. The accounts never call each other, so they can't deadlock.
"""

import uuid
from dataclasses import dataclass

import uvactor
from uvactor.durable import Entity, open_entities


@dataclass
class AccountState:
    balance: int = 0


class Account(Entity[AccountState]):
    async def deposit(self, amount: int) -> None:
        self.state.balance += amount

    async def withdraw(self, amount: int) -> bool:
        is_covered = 0 < amount <= self.state.balance
        if is_covered:
            self.state.balance -= amount
        return is_covered

    async def get_balance(self) -> int:
        return self.state.balance


@dataclass
class TransferState:
    source: str = ""
    target: str = ""
    amount: int = 0
    status: str = "new"


class Transfer(Entity[TransferState]):
    async def start_transfer(self, source: str, target: str, amount: int) -> None:
        if self.state.status == "new":
            self.state = TransferState(source, target, amount, "pending")
            self.set_alarm("execute", delay=0)

    async def on_alarm(self, name: str) -> None:
        source = self.entities.get_proxy(Account, self.state.source, idempotency_key=f"withdraw {self.key}")
        target = self.entities.get_proxy(Account, self.state.target, idempotency_key=f"deposit {self.key}")
        is_covered = await source.withdraw(self.state.amount)
        if is_covered:
            await target.deposit(self.state.amount)
        self.state.status = "completed" if is_covered else "declined"
        self.publish_event(self.state.status)


async def main() -> None:
    async with (
        uvactor.ActorSystem() as system,
        open_entities(system, [Account, Transfer], store="bank.db") as entities,
    ):
        await entities.get_proxy(Account, "checking").deposit(100)
        transfer_id = str(uuid.uuid7())
        async with entities.subscribe_events(Transfer, transfer_id) as statuses:
            await entities.get_proxy(Transfer, transfer_id).start_transfer("checking", "savings", 30)
            print("transfer:", await anext(statuses))
        async for key in entities.list_keys(Account):
            print(f"{key}:", await entities.get_proxy(Account, key).get_balance())


if __name__ == "__main__":
    uvactor.run(main())
