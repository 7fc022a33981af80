import { setTimeout as sleep } from "node:timers/promises";

import { Connection } from "./connection.js";
import { NsboxError } from "./error.js";
import { PrivateServer } from "./private.js";
import { encode, parseOutput, parseResult } from "./wire.js";

/** @import * as api from "./api.js" */
/** @import { Body } from "./connection.js" */

const maxIdle = 64;
const maxIdleMs = 20_000;
const maxPauseSeconds = 10;
const noBody = new Uint8Array();

/** Requests on kept connections. */
export class Transport {
  #flags;
  #ca;
  #retries;
  #prefix = "";
  #headers = "Host: localhost\r\n";
  #closed = false;
  /** @type {string | URL | undefined} Undefined for a private server. */
  #address;
  /** @type {PrivateServer | undefined} */
  #server;
  /** @type {{connection: Connection, since: number}[]} */
  #idle = [];
  /** @type {Set<Connection>} */
  #busy = new Set();

  /** @param {api.ClientOptions} options */
  constructor({ url = process.env.NSBOX_URL, token = process.env.NSBOX_TOKEN, flags = [], ca, retries = 3 }) {
    this.#flags = flags;
    this.#ca = ca;
    this.#retries = retries;
    if (!url) return;
    if (flags.length) throw new TypeError("flags are for a private server, but a URL was given, or NSBOX_URL is set");
    this.#address = parseAddress(url);
    if (typeof this.#address !== "string") {
      this.#prefix = this.#address.pathname.replace(/\/+$/, "");
      this.#headers = `Host: ${this.#address.host}\r\n`;
    }
    token = token?.trim() ?? "";
    if (/[^ -~]/.test(token)) throw new TypeError("a token is one line of ASCII");
    if (token) this.#headers += `Authorization: Bearer ${token}\r\n`;
  }

  async close() {
    this.#closed = true;
    for (const { connection } of this.#idle.splice(0)) connection.close();
    for (const connection of this.#busy) connection.close(new Error("the client is closed"));
    await this.#server?.close();
  }

  /** @type {(method: string, target: string, body?: object, signal?: AbortSignal) => Promise<any>} */
  async call(method, target, body, signal) {
    const data = await this.fetch(method, target, body && encode(body), signal);
    return data.length ? JSON.parse(data.toString()) : {};
  }

  /** @type {(method: string, target: string, body?: Body, signal?: AbortSignal) => Promise<Buffer>} */
  async fetch(method, target, body, signal) {
    const chunks = [];
    for await (const chunk of this.chunks(method, target, body, signal)) chunks.push(chunk);
    return Buffer.concat(chunks);
  }

  /** @type {(target: string, body: object, options: api.ExecOptions) => Promise<api.Result>} */
  async run(target, body, { onOutput, signal }) {
    if (!onOutput) return parseResult(await this.call("POST", target, body, signal));
    const decoder = new TextDecoder();
    let result;
    let rest = "";
    for await (const chunk of this.chunks("POST", target, encode({ ...body, stream: true }), signal)) {
      const lines = decoder.decode(chunk, { stream: true }).split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop() ?? "";
      for (const event of lines.map((line) => JSON.parse(line))) {
        if (event.type === "result") result = parseResult(event.result);
        else if (event.type === "error") throw new NsboxError(500, event.error.code, event.error.message);
        else if (event.type === "stdout" || event.type === "stderr") await onOutput(parseOutput(event));
      }
    }
    if (!result) throw new NsboxError(0, "transport", "the stream ended without a result");
    return result;
  }

  /**
   * Yields a reply's body. Only a request that the server says it did not run is sent again.
   * @param {string} method
   * @param {string} target
   * @param {Body} body
   * @param {AbortSignal} [signal]
   * @returns {AsyncGenerator<Buffer>}
   */
  async *chunks(method, target, body = noBody, signal) {
    for (let retries = this.#retries; ; retries--) {
      const connection = this.#reuse() ?? (await this.#connect());
      const abort = () => connection.close();
      const failure = [];
      let head;
      let keep = false;
      this.#busy.add(connection);
      signal?.addEventListener("abort", abort);
      try {
        signal?.throwIfAborted();
        connection.send(`${method} ${this.#prefix}${target} HTTP/1.1\r\n${this.#headers}`, body);
        head = await connection.head();
        for await (const chunk of connection.body(head)) {
          if (head.status < 300) yield chunk;
          else failure.push(chunk);
        }
        keep = head.status < 500 && head.headers.get("connection") !== "close";
      } catch (error) {
        signal?.throwIfAborted();
        const { message, code } = /** @type {NodeJS.ErrnoException} */ (error);
        throw new NsboxError(0, "transport", `lost the server: ${message || code}`, error);
      } finally {
        signal?.removeEventListener("abort", abort);
        this.#release(connection, keep);
      }
      if (head.status < 300) return;
      const error = refusal(head.status, Buffer.concat(failure).toString());
      if (!["busy", "draining"].includes(error.code) || retries <= 0) throw error;
      const seconds = Math.min(Number(head.headers.get("retry-after") ?? 1) || 0, maxPauseSeconds);
      await sleep(seconds * 1000 * (1 + Math.random() / 2), undefined, { signal });
    }
  }

  #reuse() {
    for (let idle; (idle = this.#idle.pop()); idle.connection.close()) {
      if (idle.connection.reusable && performance.now() - idle.since < maxIdleMs) return idle.connection;
    }
  }

  async #connect() {
    if (!this.#closed && !this.#address && !this.#server?.alive) this.#server = new PrivateServer(this.#flags);
    const url = this.#closed ? undefined : await this.#server?.url;
    if (this.#closed) throw new NsboxError(0, "transport", "the client is closed");
    return new Connection(this.#address ?? parseAddress(String(url)), this.#ca);
  }

  /**
   * Closing a connection ends its request's program.
   * @type {(connection: Connection, keep: boolean) => void}
   */
  #release(connection, keep) {
    this.#busy.delete(connection);
    if (!keep || !connection.reusable || this.#idle.length === maxIdle) return connection.close();
    connection.rest();
    this.#idle.push({ connection, since: performance.now() });
  }
}

/** @type {(url: string) => string | URL} */
function parseAddress(url) {
  if (/^unix:./i.test(url)) return url.replace(/^unix:(\/\/)?/i, "");
  if (/^https?:\/\/[^@/]+(\/|$)/i.test(url)) return new URL(url);
  throw new TypeError("a server's URL is unix:PATH, http://HOST:PORT or https://HOST:PORT, with no credentials");
}

/** @type {(status: number, text: string) => NsboxError} */
function refusal(status, text) {
  try {
    const { code, message } = JSON.parse(text).error;
    if (code) return new NsboxError(status, code, message);
  } catch {
    // It comes from a proxy.
  }
  return new NsboxError(status, "http", `HTTP ${status}: ${text.slice(0, 200).trim()}`);
}
