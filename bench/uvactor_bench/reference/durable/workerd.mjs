// The durable counter as a SQLite-backed Durable Object. The output gate delays each reply until its write is synced.
import { DurableObject } from "cloudflare:workers";

export class Counter extends DurableObject {
  incrementCount() {
    this.count = (this.count ?? this.ctx.storage.kv.get("count") ?? 0) + 1;
    this.ctx.storage.kv.put("count", this.count);
    return this.count;
  }
}

export default {
  async fetch(request, env) {
    const key = request.url.split("/counters/")[1];
    if (request.method !== "POST" || !key) return new Response(null, { status: 404 });
    return new Response(String(await env.COUNTERS.getByName(key).incrementCount()));
  },
};
