// The reference application on Node.js. Arguments: echo|http|routes|tls|http2|websocket PORT
import { readFileSync } from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import net from "node:net";

const require = createRequire(import.meta.url); // unlike import, it searches NODE_PATH
const [mode, port] = process.argv.slice(2);
const largeBody = Buffer.from("0123456789abcdef".repeat(6400));
const streamChunk = Buffer.from("0123456789abcdef".repeat(64));
const inventory = { levels: new Map([["anvil", 12], ["rope", 40]]), lookupCount: 0 };

// One pipelined connection: a line per request, and replies in request order.
const backend = { socket: null, callbacks: [], partialLine: "" };

function sendBackendRequest(key, callback) {
  backend.socket ??= net
    .connect({ host: "127.0.0.1", port: Number(process.env.BENCH_BACKEND_PORT), noDelay: true })
    .on("data", (data) => {
      const lines = (backend.partialLine + data.latin1Slice()).split("\n");
      backend.partialLine = lines.pop();
      backend.callbacks.splice(0, lines.length).forEach((resolve, index) => resolve(lines[index]));
    });
  backend.callbacks.push(callback);
  backend.socket.write(`${key}\n`);
}

function sendBody(response, type, body) {
  response.writeHead(200, { "Content-Type": type, "Content-Length": Buffer.byteLength(body) });
  response.end(body);
}

function sendJson(response, value) {
  sendBody(response, "application/json", JSON.stringify(value));
}

function sendStatus(response, status) {
  response.statusCode = status;
  response.end();
}

function createOrder(request, response) {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => {
    try {
      const { customer, items } = JSON.parse(Buffer.concat(chunks));
      sendJson(response, { customer, total: items.reduce((sum, item) => sum + item.quantity * item.cents, 0) });
    } catch {
      sendStatus(response, 400);
    }
  });
}

async function streamChunks(request, response) {
  response.writeHead(200, { "Content-Type": "application/octet-stream" });
  for (let index = 0; index < 64; index++) {
    if (!response.write(streamChunk)) await new Promise((resolve) => response.once("drain", resolve));
  }
  response.end();
}

function receiveUpload(request, response) {
  let size = 0;
  request.on("data", (chunk) => (size += chunk.length));
  request.on("end", () => sendBody(response, "text/plain", String(size)));
}

// Node.js has no router, so routes are looked up by exact path, and then by the prefix before a parameter.
const routesByPath = new Map([
  ["/", { GET: (request, response) => response.end() }],
  ["/async", { GET: async (request, response) => response.end() }],
  ["/timer", { GET: (request, response) => setTimeout(() => response.end(), 1) }],
  ["/orders", { POST: createOrder }],
  ["/large", { GET: (request, response) => sendBody(response, "application/octet-stream", largeBody) }],
  ["/stream", { GET: streamChunks }],
  ["/upload", { POST: receiveUpload }],
]);
const routesByPrefix = new Map([
  ["/backend/", {
    GET: (request, response, key) => sendBackendRequest(key, (line) => sendBody(response, "text/plain", line)),
  }],
  ["/users/", {
    GET(request, response, id, query) {
      sendJson(response, { id, q: new URLSearchParams(query).get("q"), agent: request.headers["user-agent"] });
    },
  }],
  ["/stock/", {
    GET(request, response, sku) {
      inventory.lookupCount++;
      sendJson(response, { sku, level: inventory.levels.get(sku) ?? 0 });
    },
  }],
]);
for (let index = 0; mode === "routes" && index < 1000; index++) {
  routesByPrefix.set(`/api/r${index}/`, {
    GET: (request, response, id) => sendBody(response, "text/plain; charset=utf-8", id),
  });
}

function routeRequest(request, response) {
  const queryIndex = request.url.indexOf("?");
  const path = queryIndex < 0 ? request.url : request.url.slice(0, queryIndex);
  let methods = routesByPath.get(path);
  let parameter;
  if (methods === undefined) {
    const parameterIndex = path.lastIndexOf("/") + 1;
    methods = routesByPrefix.get(path.slice(0, parameterIndex));
    parameter = decodeURIComponent(path.slice(parameterIndex));
  }
  const handler = methods?.[request.method];
  if (handler === undefined) sendStatus(response, methods ? 405 : 404);
  else handler(request, response, parameter, queryIndex < 0 ? "" : request.url.slice(queryIndex + 1));
}

function echoData(socket) {
  socket.on("error", () => socket.destroy());
  socket.pipe(socket);
}

function createWebSocketServer() {
  const server = http.createServer();
  const sockets = new (require("ws").WebSocketServer)({ server });
  sockets.on("connection", (socket, request) => {
    socket.on("error", () => socket.terminate());
    if (request.url === "/broadcast") socket.on("message", (data) => sockets.clients.forEach((to) => to.send(data)));
    else socket.on("message", (data) => socket.send(data));
  });
  return server;
}

function createServer() {
  const options = { keepAliveTimeout: 75_000 };
  switch (mode) {
    case "echo":
      return net.createServer({ noDelay: true }, echoData);
    case "tls":
      options.cert = readFileSync(process.env.BENCH_CERTIFICATE_FILE);
      options.key = readFileSync(process.env.BENCH_KEY_FILE);
      return require("node:https").createServer(options, routeRequest);
    case "http2":
      return require("node:http2").createServer(routeRequest);
    case "websocket":
      return createWebSocketServer();
    default:
      return http.createServer(options, routeRequest);
  }
}

createServer().listen({ host: "127.0.0.1", port: Number(port), backlog: 4096 });
