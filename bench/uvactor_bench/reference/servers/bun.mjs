// The reference application on Bun's native API. Arguments: echo|http|routes|tls|websocket PORT
// Every route has a handler function: Bun would serve a constant Response without running JavaScript.
const [mode, port] = process.argv.slice(2);
const address = { hostname: "127.0.0.1", port: Number(port) };
const largeBody = Buffer.from("0123456789abcdef".repeat(6400));
const streamChunk = Buffer.from("0123456789abcdef".repeat(64));
const inventory = { levels: new Map([["anvil", 12], ["rope", 40]]), lookupCount: 0 };

// One pipelined connection: a line per request, and replies in request order.
const backend = { callbacks: [], partialLine: "" };
if (process.env.BENCH_BACKEND_PORT) {
  backend.socket = await Bun.connect({
    hostname: "127.0.0.1",
    port: Number(process.env.BENCH_BACKEND_PORT),
    socket: {
      data(socket, data) {
        const lines = (backend.partialLine + data.toString("latin1")).split("\n");
        backend.partialLine = lines.pop();
        backend.callbacks.splice(0, lines.length).forEach((resolve, index) => resolve(lines[index]));
      },
    },
  });
  backend.socket.setNoDelay(true);
}

function sendBackendRequest(key) {
  backend.socket.write(`${key}\n`);
  return new Promise((resolve) => backend.callbacks.push(resolve));
}

async function createOrder(request) {
  const { customer, items } = await request.json();
  return Response.json({ customer, total: items.reduce((sum, item) => sum + item.quantity * item.cents, 0) });
}

async function* generateChunks() {
  for (let index = 0; index < 64; index++) yield streamChunk;
}

async function receiveUpload(request) {
  let size = 0;
  for await (const chunk of request.body) size += chunk.length;
  return new Response(String(size));
}

const routes = {
  "/": { GET: () => new Response() },
  "/async": { GET: async () => new Response() },
  "/timer": { GET: () => Bun.sleep(1).then(() => new Response()) },
  "/backend/:key": { GET: async (request) => new Response(await sendBackendRequest(request.params.key)) },
  "/users/:id": {
    GET({ url, params, headers }) {
      const query = new URLSearchParams(url.slice(url.indexOf("?") + 1));
      return Response.json({ id: params.id, q: query.get("q"), agent: headers.get("user-agent") });
    },
  },
  "/orders": { POST: createOrder },
  "/stock/:sku": {
    GET({ params: { sku } }) {
      inventory.lookupCount++;
      return Response.json({ sku, level: inventory.levels.get(sku) ?? 0 });
    },
  },
  "/large": { GET: () => new Response(largeBody) },
  "/stream": { GET: () => new Response(generateChunks()) },
  "/upload": { POST: receiveUpload },
};
for (let index = 0; mode === "routes" && index < 1000; index++) {
  routes[`/api/r${index}/:id`] = { GET: (request) => new Response(request.params.id) };
}

// Bun's TCP sockets don't buffer, so `socket.data` holds the bytes that a write didn't accept.
function echoData(socket, data) {
  const output = socket.data ? Buffer.concat([socket.data, data]) : data;
  const sentSize = Math.max(0, socket.write(output));
  socket.data = sentSize < output.length ? Buffer.from(output.subarray(sentSize)) : undefined;
}

if (mode === "echo") {
  const drain = (socket) => socket.data && echoData(socket, Buffer.alloc(0));
  Bun.listen({ ...address, socket: { open: (socket) => socket.setNoDelay(true), data: echoData, drain } });
} else if (mode === "websocket") {
  const server = Bun.serve({
    ...address,
    fetch: (request) => void server.upgrade(request, { data: { isBroadcast: request.url.endsWith("/broadcast") } }),
    websocket: {
      open: (socket) => socket.data.isBroadcast && socket.subscribe("all"),
      message: (socket, data) => (socket.data.isBroadcast ? server.publish("all", data) : socket.send(data)),
    },
  });
} else {
  const tls = mode === "tls"
    ? { cert: Bun.file(process.env.BENCH_CERTIFICATE_FILE), key: Bun.file(process.env.BENCH_KEY_FILE) }
    : undefined;
  Bun.serve({ ...address, routes, tls, development: false, idleTimeout: 75 });
}
