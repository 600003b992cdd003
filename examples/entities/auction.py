"""Auctions that close on time and survive a crash. Run it with: uvactor http auction:app --workers 2"""

from dataclasses import dataclass

from uvactor.durable import Entity, open_entities
from uvactor_servers import App, HTTPError, Request, Response


@dataclass
class Bid:
    bidder: str = ""
    amount: int = 0


@dataclass
class AuctionState:
    highest_bid: Bid | None = None
    status: str = "new"


class Auction(Entity[AuctionState]):
    async def start_bidding(self, duration: float) -> None:
        if self.state.status != "new":
            raise HTTPError(409, f"the auction is already {self.state.status}")
        self.state.status = "open"
        self.set_alarm("close", delay=duration)
        self.publish_event(self.state)

    async def place_bid(self, bid: Bid) -> AuctionState:
        minimum = self.state.highest_bid.amount + 1 if self.state.highest_bid else 1
        if self.state.status != "open" or bid.amount < minimum:
            raise HTTPError(409, f"the auction is {self.state.status}, and the minimum bid is {minimum}")
        self.state.highest_bid = bid
        self.publish_event(self.state)
        return self.state

    async def get_state(self) -> AuctionState:
        return self.state

    async def on_alarm(self, name: str) -> None:
        self.state.status = "closed"
        self.publish_event(self.state)


app = App(lifespan=lambda system: open_entities(system, [Auction], store="auctions.db"))


@app.route("/auctions/{key}", methods=["GET", "PUT"])
async def start_or_get_auction(request: Request) -> Response:
    auction = request.state.get_proxy(Auction, request.params["key"])
    if request.method == "PUT":  # the body is the duration in seconds
        await auction.start_bidding(await request.json(float))
    return Response.json(await auction.get_state())


@app.post("/auctions/{key}/bids")
async def place_bid(request: Request) -> Response:
    auction = request.state.get_proxy(Auction, request.params["key"], request.headers.get("idempotency-key"))
    return Response.json(await auction.place_bid(await request.json(Bid)))
