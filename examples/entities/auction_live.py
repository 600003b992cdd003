"""Adds a live feed and a bidding page to auction.py.

    pip install 'uvactor[websockets]'
    uvactor http auction_live:app --app-dir examples/entities --workers 2

Open http://127.0.0.1:8000/ in two windows. They see each other's bids, whichever worker serves them.
"""

from pathlib import Path

import msgspec
from auction import Auction, app

from uvactor.durable import SubscriptionLost
from uvactor_servers import Request, Response, WebSocket

PAGE = Path(__file__).with_suffix(".html").read_bytes()
TRY_AGAIN_LATER = 1013


@app.get("/")
def get_page(request: Request) -> Response:
    return Response(PAGE, headers={"content-type": "text/html; charset=utf-8"})


@app.websocket("/auctions/{key}/live")
async def stream_state(websocket: WebSocket) -> None:
    entities, key = websocket.request.state, websocket.request.params["key"]
    try:
        # Subscribe before reading the state, so that no change can fall between the two.
        async with entities.subscribe_events(Auction, key) as events:
            state = await entities.get_proxy(Auction, key).get_state()
            await websocket.send(msgspec.json.encode(state).decode())
            async for state in events:
                await websocket.send(msgspec.json.encode(state).decode())
    except SubscriptionLost:
        await websocket.close(TRY_AGAIN_LATER)  # the page reconnects and gets the current state
