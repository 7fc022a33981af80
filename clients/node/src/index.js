import { Sandbox } from "./sandbox.js";
import { Transport } from "./transport.js";
import { programBody, segment, withQuery } from "./wire.js";

/** @import * as api from "./api.js" */

export { NsboxError } from "./error.js";

/** @implements {api.Client} */
export class Client {
  #transport;

  /** @param {api.ClientOptions} options */
  constructor(options = {}) {
    if (typeof options !== "object") throw new TypeError("write new Client({ url, token })");
    this.#transport = new Transport(options);
  }

  /** @type {api.Client["run"]} */
  async run(program, options) {
    return this.#transport.run("/v1/run", ...programBody(program, options));
  }

  /** @type {api.Client["start"]} */
  async start(config) {
    return new Sandbox(this.#transport, await this.#transport.call("POST", "/v1/sandboxes", config));
  }

  /** @type {api.Client["fetch"]} */
  async fetch(id) {
    return new Sandbox(this.#transport, await this.#transport.call("GET", `/v1/sandboxes/${segment(id)}`));
  }

  /** @type {api.Client["query"]} */
  async query(name) {
    /** @type {{sandboxes: {id: string}[]}} */
    const { sandboxes } = await this.#transport.call("GET", withQuery("/v1/sandboxes", { name }));
    return sandboxes.map((status) => new Sandbox(this.#transport, status));
  }

  /** @type {api.Client["request"]} */
  async request(method, route, body) {
    if (!/^[A-Z]+ \/[!-~]*$/.test(`${method} ${route}`)) throw new TypeError("bad request; quote the route as in a URL");
    return this.#transport.call(method, route, body);
  }

  close() {
    return this.#transport.close();
  }

  [Symbol.asyncDispose]() {
    return this.close();
  }
}

/** @type {Client | undefined} */
let sharedClient;
const shared = () => (sharedClient ??= new Client());

/** @type {typeof api.run} */
export const run = async (program, options) => shared().run(program, options);

/** @type {typeof api.start} */
export const start = async (config) => shared().start(config);

/** @type {typeof api.fetch} */
export const fetch = async (id) => shared().fetch(id);

/** @type {typeof api.query} */
export const query = async (name) => shared().query(name);
