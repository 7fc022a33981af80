import { createReadStream } from "node:fs";
import net from "node:net";
import tls from "node:tls";

/** @typedef {Uint8Array | {file: string, size: number}} Body */
/** @typedef {{status: number, headers: Map<string, string>}} Head */

const maxBuffered = 256 << 10;

/** One HTTP/1.1 connection. It stands in for node:http, which would double what a call costs the client. */
export class Connection {
  #socket;
  #sent = true;
  #ended = false;
  #wake = () => {};
  /** @type {Buffer} */
  #buffer = Buffer.alloc(0);
  /** @type {unknown} */
  #failure;

  /**
   * @param {string | URL} address A socket's path, or a URL.
   * @param {string | Uint8Array} [ca]
   */
  constructor(address, ca) {
    this.#socket = dial(address, ca)
      .on("data", (chunk) => {
        this.#buffer = this.#buffer.length ? Buffer.concat([this.#buffer, chunk]) : chunk;
        if (this.#buffer.length > maxBuffered) this.#socket.pause();
        this.#wake();
      })
      .on("end", () => this.close())
      .on("error", (error) => this.close(error));
  }

  get reusable() {
    return this.#sent && !this.#ended && !this.#buffer.length && !this.#socket.writableLength;
  }

  /** An idle connection does not keep the process alive. */
  rest() {
    this.#socket.unref().resume();
  }

  /** @param {unknown} [failure] */
  close(failure) {
    this.#failure ??= failure;
    this.#ended = true;
    this.#socket.destroy();
    this.#wake();
  }

  /**
   * Does not wait, since a refusal can come before the whole body is sent.
   * @type {(head: string, body: Body) => void}
   */
  send(head, body) {
    const size = "file" in body ? body.size : body.length;
    const start = Buffer.from(`${head}Content-Length: ${size}\r\n\r\n`);
    this.#socket.ref().write("file" in body ? start : Buffer.concat([start, body]));
    if (!("file" in body) || size === 0) return;
    this.#sent = false;
    const source = createReadStream(body.file, { end: size - 1 });
    const abandon = () => source.destroy();
    this.#socket.once("close", abandon);
    source.on("error", (error) => this.close(error)).pipe(this.#socket, { end: false });
    source.on("end", () => {
      this.#socket.off("close", abandon);
      this.#sent = true;
      if (source.bytesRead < size) this.close(new Error("the file shrank while it was sent"));
    });
  }

  /** @returns {Promise<Head>} */
  async head() {
    const [first, ...lines] = (await this.#until("\r\n\r\n")).toLowerCase().split("\r\n");
    const status = Number(first.split(" ")[1]);
    if (!first.startsWith("http/1.") || !status) throw new Error("the reply is not HTTP");
    const headers = new Map();
    for (const line of lines) headers.set(line.slice(0, line.indexOf(":")), line.slice(line.indexOf(":") + 1).trim());
    return status < 200 ? this.head() : { status, headers };
  }

  /** @param {Head} head */
  async *body({ status, headers }) {
    const chunked = headers.get("transfer-encoding")?.includes("chunked");
    const length = status === 204 ? 0 : Number(headers.get("content-length") ?? Infinity);
    for (let size = 1; size > 0; ) {
      size = chunked ? parseInt(await this.#until("\r\n"), 16) : length;
      if (!(size >= 0)) throw new Error("the reply has a bad length");
      for (let left = size; left > 0; ) {
        while (!this.#buffer.length) {
          if (left === Infinity && this.#ended && !this.#failure) return;
          await this.#more();
        }
        const chunk = this.#take(left);
        left -= chunk.length;
        yield chunk;
      }
      if (!chunked) return;
      while (await this.#until("\r\n")); // the empty line after a chunk, or the trailer after the last
    }
  }

  /** @param {string} delimiter */
  async #until(delimiter) {
    let end;
    while ((end = this.#buffer.indexOf(delimiter)) < 0) {
      if (this.#buffer.length > maxBuffered) throw new Error("the reply has too long a line");
      await this.#more();
    }
    return this.#take(end + delimiter.length).toString("latin1", 0, end);
  }

  /** @param {number} size */
  #take(size) {
    const chunk = this.#buffer.subarray(0, size);
    this.#buffer = this.#buffer.subarray(chunk.length);
    return chunk;
  }

  /** @returns {Promise<void>} */
  #more() {
    if (this.#ended) throw this.#failure ?? new Error("the reply was cut");
    this.#socket.resume();
    return new Promise((resolve) => (this.#wake = resolve));
  }
}

/** @type {(address: string | URL, ca?: string | Uint8Array) => net.Socket} */
function dial(address, ca) {
  if (typeof address === "string") return net.connect({ path: address });
  const secure = address.protocol === "https:";
  const host = address.hostname.replace(/^\[|\]$/g, "");
  const port = Number(address.port) || (secure ? 443 : 80);
  const socket = secure
    ? tls.connect({ host, port, servername: net.isIP(host) ? undefined : host, ca: ca && Buffer.from(ca) })
    : net.connect({ host, port });
  return socket.setNoDelay().setKeepAlive(true, 60_000);
}
