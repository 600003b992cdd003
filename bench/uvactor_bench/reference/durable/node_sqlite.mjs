// The durable counter on node:http and node:sqlite. Arguments: group-commit|commit-per-request PORT
import http from "node:http";
import { DatabaseSync } from "node:sqlite";

const [mode, port] = process.argv.slice(2);
const database = new DatabaseSync(`${process.env.BENCH_DATA_DIRECTORY}/counters.db`);
database.exec(`
  PRAGMA journal_mode = WAL;
  PRAGMA synchronous = FULL;
  CREATE TABLE IF NOT EXISTS counters (key TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;
`);
const [begin, commit] = [database.prepare("BEGIN IMMEDIATE"), database.prepare("COMMIT")];
const selectCount = database.prepare("SELECT count FROM counters WHERE key = ?");
const storeCount = database.prepare(
  "INSERT INTO counters VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET count = excluded.count",
);

// This process is the only writer, so it caches the counts and writes each changed key once per commit.
const counts = new Map();
const changedKeys = new Set();
let pendingReplies = [];

function commitBatch() {
  begin.run();
  for (const key of changedKeys) storeCount.run(key, counts.get(key));
  commit.run();
  changedKeys.clear();
  for (const [response, body] of pendingReplies) {
    response.writeHead(200, { "Content-Type": "text/plain", "Content-Length": body.length }).end(body);
  }
  pendingReplies = [];
}

function incrementCounter(request, response) {
  if (request.method !== "POST" || !request.url.startsWith("/counters/")) {
    response.writeHead(404).end();
    return;
  }
  const key = decodeURIComponent(request.url.slice("/counters/".length));
  const count = (counts.get(key) ?? selectCount.get(key)?.count ?? 0) + 1;
  counts.set(key, count);
  changedKeys.add(key);
  pendingReplies.push([response, String(count)]);
  if (mode === "commit-per-request") commitBatch();
  else if (pendingReplies.length === 1) setImmediate(commitBatch); // after all reads of this loop iteration
}

http
  .createServer({ keepAliveTimeout: 75_000 }, incrementCounter)
  .listen({ host: "127.0.0.1", port: Number(port), backlog: 4096 });
