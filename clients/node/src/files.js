import { randomUUID } from "node:crypto";
import { createWriteStream } from "node:fs";
import { rename, rm, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

import { NsboxError } from "./error.js";
import { parseEntry, withQuery } from "./wire.js";

/** @import * as api from "./api.js" */
/** @import { Transport } from "./transport.js" */

/** @implements {api.Files} */
export class Files {
  #transport;
  #route;

  /**
   * @param {Transport} transport
   * @param {string} route
   */
  constructor(transport, route) {
    this.#transport = transport;
    this.#route = route;
  }

  /** @type {api.Files["read"]} */
  read(path, { maxBytes = 256 * 2 ** 20 } = {}) {
    return buffer(this.#chunks(path, maxBytes));
  }

  /** @type {api.Files["readText"]} */
  async readText(path) {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(await this.read(path));
  }

  /** @type {api.Files["write"]} */
  async write(path, content, { append, mode } = {}) {
    const target = withQuery(this.#route, { path, append, mode: mode?.toString(8) });
    await this.#transport.fetch("PUT", target, typeof content === "string" ? Buffer.from(content) : content);
  }

  /** @type {api.Files["upload"]} */
  async upload(local, path, { mode } = {}) {
    const info = await stat(local);
    if (!info.isFile()) throw new TypeError(`${local} is not a regular file`);
    const target = withQuery(this.#route, { path, mode: mode?.toString(8) });
    await this.#transport.fetch("PUT", target, { file: local, size: info.size });
  }

  /** @type {api.Files["download"]} */
  async download(path, local, { maxBytes = 16 * 2 ** 30 } = {}) {
    const partial = join(dirname(local), `.nsbox-${randomUUID()}`);
    const file = createWriteStream(partial, { flags: "wx" });
    const closed = new Promise((resolve) => file.on("close", () => resolve(undefined)));
    try {
      await pipeline(this.#chunks(path, maxBytes), file);
      await rename(partial, local);
    } finally {
      await closed;
      await rm(partial, { force: true });
    }
  }

  /** @type {api.Files["stat"]} */
  async stat(path) {
    return parseEntry(await this.#transport.call("GET", withQuery(`${this.#route}/stat`, { path })));
  }

  /** @type {api.Files["list"]} */
  async list(path) {
    const { entries, truncated } = await this.#transport.call("GET", withQuery(`${this.#route}/list`, { path }));
    return { entries: (entries ?? []).map(parseEntry), truncated };
  }

  /** @type {api.Files["mkdir"]} */
  async mkdir(path) {
    await this.#transport.call("POST", `${this.#route}/mkdir`, { path });
  }

  /** @type {api.Files["remove"]} */
  async remove(path, { recursive } = {}) {
    await this.#transport.call("DELETE", withQuery(this.#route, { path, recursive }));
  }

  /** @type {api.Files["edit"]} */
  async edit(path, old, replacement, options) {
    const body = { path, old, new: replacement, ...options };
    return (await this.#transport.call("POST", `${this.#route}/edit`, body)).replacements;
  }

  /** @type {api.Files["search"]} */
  async search(pattern, options) {
    const { matches, truncated } = await this.#transport.call("POST", `${this.#route}/search`, { pattern, ...options });
    return { matches: matches ?? [], truncated };
  }

  /**
   * @param {string} path
   * @param {number} maxBytes
   */
  async *#chunks(path, maxBytes) {
    let size = 0;
    for await (const chunk of this.#transport.chunks("GET", withQuery(this.#route, { path }))) {
      size += chunk.length;
      if (size > maxBytes) throw new NsboxError(0, "too_large", `${path} is larger than maxBytes, which is ${maxBytes}`);
      yield chunk;
    }
  }
}
