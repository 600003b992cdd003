"""The reference application, in each server's own API. Every route does the same work in all of them.

GET  /                 an empty body
GET  /async            an empty body, from an async handler
GET  /timer            an empty body, after a 1 ms timer
GET  /backend/{key}    the reply of a TCP backend to `key`, over one pipelined connection
GET  /users/{id}?q=    JSON of the path parameter, the query value and the User-Agent header
POST /orders           JSON of the posted order's customer and total
GET  /stock/{sku}      JSON of a level read from shared state, which also counts the lookup
GET  /large            100 KiB
GET  /stream           64 chunks of 1 KiB, through the server's streaming API
POST /upload           the size of the request body, which is read as a stream
GET  /api/r{n}/{id}    the id; 1000 such routes, in the "routes" mode only

WebSocket /echo        returns each message
WebSocket /broadcast   sends each message to every connection of this route

The runner sets BENCH_BACKEND_PORT, BENCH_CERTIFICATE_FILE, BENCH_KEY_FILE and BENCH_DATA_DIRECTORY.
"""

LARGE_BODY = b"0123456789abcdef" * 6400
STREAM_CHUNK = b"0123456789abcdef" * 64
STREAM_CHUNK_COUNT = 64
TIMER_SECONDS = 0.001
ROUTE_COUNT = 1000
STOCK_LEVELS = {"anvil": 12, "rope": 40}
BACKLOG = 4096
