import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

import { NsboxError } from "./error.js";

/** @import { Socket } from "node:net" */

const maxErrorText = 4096;

/** A server that lives and dies with this process, and never keeps it alive. */
export class PrivateServer {
  #child;
  #ended;
  alive = true;

  /** @param {string[]} flags */
  constructor(flags) {
    const program = process.env.NSBOX_PROGRAM || "nsbox";
    // Its stdin is the lifeline. In a session of its own, it outlasts a Ctrl-C that the caller handles.
    const child = spawn(program, ["serve", "--private", "--trust-requests", ...flags], { detached: true });
    let errors = "";
    child.stderr.setEncoding("utf8").on("data", (text) => (errors = (errors + text).slice(-maxErrorText)));
    this.#child = child;
    /** @type {Promise<string>} Why it ended. */
    this.#ended = new Promise((resolve) => {
      child.on("error", (error) =>
        resolve(`cannot start ${program}: ${error.message}; install nsbox, or set NSBOX_PROGRAM or NSBOX_URL`),
      );
      child.on("close", () => resolve(`the server did not start: ${errors.trim()}`));
    }).finally(() => (this.alive = false));
    /** @type {Promise<string>} */
    const ready = new Promise((resolve, reject) => {
      createInterface(child.stdout).once("line", resolve);
      this.#ended.then((why) => reject(new NsboxError(0, "transport", why)));
    });
    /** @type {Promise<string>} */
    this.url = ready.then((line) => {
      if (this.alive) this.#holdProcess("unref");
      return JSON.parse(line).url;
    });
  }

  async close() {
    this.alive = false;
    this.#holdProcess("ref");
    this.#child.stdin.destroy();
    await this.#ended;
  }

  /** @param {"ref" | "unref"} method */
  #holdProcess(method) {
    this.#child[method]();
    for (const pipe of this.#child.stdio) /** @type {Socket} */ (pipe)[method]();
  }
}
