import { NsboxError } from "./error.js";
import { Files } from "./files.js";
import { duration, exact, parseStatus, programBody, segment, withQuery } from "./wire.js";

/** @import * as api from "./api.js" */
/** @import { Transport } from "./transport.js" */

// Each wait is shorter than a proxy's patience with a silent connection.
const longestWaitMs = 25_000;

/** @implements {api.Job} */
class Job {
  #transport;
  #route;

  /**
   * @param {Transport} transport
   * @param {string} parent
   * @param {string} id
   */
  constructor(transport, parent, id) {
    this.id = id;
    this.#transport = transport;
    this.#route = `${parent}/${segment(id)}`;
  }

  /** @type {api.Job["status"]} */
  async status() {
    return parseStatus(await this.#transport.call("GET", this.#route));
  }

  /** @type {api.Job["wait"]} */
  async wait(ms = Infinity) {
    const deadline = performance.now() + ms;
    for (let left = ms; left > 0; left = deadline - performance.now()) {
      const timeout = duration(Math.min(left, longestWaitMs));
      const status = parseStatus(await this.#transport.call("POST", `${this.#route}/wait`, { timeout }));
      if (!status.running) return status;
    }
    return this.status();
  }

  /** @type {api.Job["kill"]} */
  async kill(signal) {
    return parseStatus(await this.#transport.call("POST", `${this.#route}/kill`, { signal }));
  }

  /** @type {api.Job["logs"]} */
  async logs(stream) {
    return (await this.#transport.fetch("GET", withQuery(`${this.#route}/logs`, { stream }))).toString();
  }

  /** @type {api.Job["follow"]} */
  follow(stream) {
    return this.#transport.chunks("GET", withQuery(`${this.#route}/logs`, { stream, follow: true }));
  }
}

/** @implements {api.Sandbox} */
export class Sandbox extends Job {
  #transport;
  #route;
  #token;

  /**
   * @param {Transport} transport
   * @param {{id: string, name?: string, token?: string}} status
   */
  constructor(transport, { id, name = "", token }) {
    super(transport, "/v1/sandboxes", id);
    this.#transport = transport;
    this.#route = `/v1/sandboxes/${segment(id)}`;
    this.#token = token;
    this.name = name;
    this.files = new Files(transport, `${this.#route}/files`);
  }

  // A getter keeps it out of logs that print the sandbox.
  get token() {
    return this.#token;
  }

  /** @type {api.Sandbox["exec"]} */
  async exec(program, options) {
    return this.#transport.run(`${this.#route}/exec`, ...programBody(program, options));
  }

  /** @type {api.Sandbox["spawn"]} */
  async spawn(command, options) {
    const [body] = programBody(command, options);
    return this.#job(await this.#call("POST", "/exec", { ...body, background: true }));
  }

  /** @type {api.Sandbox["jobs"]} */
  async jobs() {
    return (await this.#call("GET", "/commands")).commands.map(this.#job, this);
  }

  /** @type {api.Sandbox["python"]} */
  async python(code, { timeoutMs, signal } = {}) {
    const cell = await this.#call("POST", "/python", { code, timeout: duration(timeoutMs) }, signal);
    /** @type {{base64: string}[]} */
    const images = cell.images ?? [];
    return { ...cell, images: images.map((image) => exact("", image.base64)) };
  }

  /** @type {api.Sandbox["resetPython"]} */
  async resetPython() {
    await this.#call("DELETE", "/python");
  }

  /** @type {api.Sandbox["diff"]} */
  async diff() {
    return (await this.#call("GET", "/diff")).changes ?? [];
  }

  /** @type {api.Sandbox["patch"]} */
  patch() {
    return this.#transport.fetch("GET", `${this.#route}/patch`);
  }

  /** @type {api.Sandbox["commit"]} */
  async commit(options) {
    const { applied, held } = await this.#call("POST", "/commit", options);
    return { applied: applied ?? [], held: held ?? [] };
  }

  /** @type {api.Sandbox["snapshot"]} */
  async snapshot(name) {
    await this.#call("POST", "/snapshot", { name });
  }

  /** @type {api.Sandbox["remove"]} */
  async remove() {
    try {
      await this.#call("DELETE", "");
    } catch (error) {
      if (!(error instanceof NsboxError && error.code === "not_found")) throw error;
    }
  }

  [Symbol.asyncDispose]() {
    return this.remove();
  }

  /** @type {Transport["call"]} */
  #call(method, suffix, body, signal) {
    return this.#transport.call(method, this.#route + suffix, body, signal);
  }

  /** @param {{id: string}} status */
  #job({ id }) {
    return new Job(this.#transport, `${this.#route}/commands`, id);
  }
}
