import { createReadStream } from "node:fs";
import http from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";

import { NsboxError } from "./error.js";
import { PrivateServer } from "./private.js";
import { encode, parseOutput, parseResult } from "./wire.js";

/** @import * as api from "./api.js" */
/** @typedef {Uint8Array | {file: string, size: number}} Body */

const idleMs = 20_000;
const maxPauseSeconds = 10;

/** HTTP on kept connections. */
export class Transport {
  #url;
  #flags;
  #retries;
  #agent;
  #request;
  #closed = false;
  /** @type {Record<string, string>} */
  #headers = {};
  /** @type {PrivateServer | undefined} */
  #server;

  /** @param {api.ClientOptions} options */
  constructor({ url = process.env.NSBOX_URL, token = process.env.NSBOX_TOKEN, flags = [], ca, retries = 3 }) {
    if (url && flags.length) throw new TypeError("flags are for a private server, but a URL was given, or NSBOX_URL is set");
    if (url && !/^(unix:.|https?:\/\/[^@/]+(\/|$))/i.test(url)) {
      throw new TypeError("a server's URL is unix:PATH, http://HOST:PORT or https://HOST:PORT, with no credentials");
    }
    if (url && token?.trim()) this.#headers.authorization = `Bearer ${token.trim()}`;
    const protocol = /^https/i.test(url ?? "") ? https : http;
    this.#agent = new protocol.Agent({ keepAlive: true, timeout: idleMs, ca: ca && Buffer.from(ca) });
    this.#request = protocol.request;
    this.#url = url;
    this.#flags = flags;
    this.#retries = retries;
  }

  async close() {
    this.#closed = true;
    this.#agent.destroy();
    await this.#server?.close();
  }

  /** @type {(method: string, target: string, body?: object, signal?: AbortSignal) => Promise<any>} */
  async call(method, target, body, signal) {
    const data = await this.fetch(method, target, body && encode(body), signal);
    return data.length ? JSON.parse(data.toString()) : {};
  }

  /** @type {(method: string, target: string, body?: Body, signal?: AbortSignal) => Promise<Buffer>} */
  async fetch(method, target, body, signal) {
    return readAll(await this.#send(method, target, body, signal), signal);
  }

  /**
   * @param {string} method
   * @param {string} target
   * @param {Body} [body]
   * @param {AbortSignal} [signal]
   * @returns {AsyncGenerator<Buffer>}
   */
  async *chunks(method, target, body, signal) {
    const reply = await this.#send(method, target, body, signal);
    try {
      for await (const chunk of reply) yield chunk;
    } catch (error) {
      throw lost(error, signal);
    }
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
   * Only a request that the server says it did not run is sent again.
   * @type {(method: string, target: string, body?: Body, signal?: AbortSignal) => Promise<http.IncomingMessage>}
   */
  async #send(method, target, body, signal) {
    for (let retries = this.#retries; ; retries--) {
      const reply = await this.#attempt(await this.#address(), method, target, body, signal);
      const { statusCode = 0, socket } = reply;
      if (statusCode < 300) return reply;
      const error = refusal(statusCode, (await readAll(reply, signal)).toString());
      if (error.code === "draining") socket.destroy(); // so that a balancer picks another server
      if (!["busy", "draining"].includes(error.code) || retries <= 0) throw error;
      const seconds = Math.min(Number(reply.headers["retry-after"] ?? 1) || 0, maxPauseSeconds);
      await sleep(seconds * 1000 * (1 + Math.random() / 2), undefined, { signal });
    }
  }

  async #address() {
    if (this.#closed) throw new NsboxError(0, "transport", "the client is closed");
    if (this.#url) return this.#url;
    if (!this.#server?.alive) this.#server = new PrivateServer(this.#flags);
    return this.#server.url;
  }

  /** @type {(url: string, method: string, target: string, body?: Body, signal?: AbortSignal) => Promise<http.IncomingMessage>} */
  #attempt(url, method, target, body = new Uint8Array(), signal) {
    const headers = { ...this.#headers, "content-length": "file" in body ? body.size : body.length };
    const options = { method, headers, signal, agent: this.#agent };
    const request = /^unix:/i.test(url)
      ? this.#request({ ...options, socketPath: url.replace(/^unix:(\/\/)?/i, ""), path: target })
      : this.#request(url.replace(/\/+$/, "") + target, options);
    return new Promise((resolve, reject) => {
      request.on("response", resolve).on("error", (error) => reject(lost(error, signal)));
      if (!("file" in body)) request.end(body);
      else if (body.size === 0) request.end();
      else {
        const source = createReadStream(body.file, { end: body.size - 1 });
        source.on("error", (error) => request.destroy(error)).pipe(request);
        source.on("end", () => source.bytesRead < body.size && request.destroy(new Error("the file shrank")));
        request.on("close", () => source.destroy());
      }
    });
  }
}

/** @type {(reply: http.IncomingMessage, signal?: AbortSignal) => Promise<Buffer>} */
function readAll(reply, signal) {
  return new Promise((resolve, reject) => {
    /** @type {Buffer[]} */
    const chunks = [];
    reply.on("data", (chunk) => chunks.push(chunk));
    reply.on("end", () => resolve(Buffer.concat(chunks))).on("error", (error) => reject(lost(error, signal)));
  });
}

/** @type {(error: any, signal?: AbortSignal) => unknown} */
function lost(error, signal) {
  if (signal?.aborted) return signal.reason;
  return new NsboxError(0, "transport", `lost the server: ${error.message || error.code}`, error);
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
