// Defines a program's globals, and returns the function that reports its value.

/**
 * @typedef {object} Bridge
 * @property {string} args
 * @property {(name: string, argument: string) => [boolean, string]} call
 * @property {(text: string) => void} stdout
 * @property {(text: string) => void} stderr
 * @property {(json: string) => void} succeed
 * @property {(message: string) => void} fail
 */

(/** @param {Bridge} bridge */ (bridge) => {
  const { parse, stringify } = JSON;

  class HostError extends Error {
    name = "HostError";
  }

  /** @param {unknown} value */
  const encode = (value) => stringify(value) ?? "null";

  /** @param {unknown} value */
  function show(value) {
    try {
      return typeof value === "object" && !(value instanceof Error) ? encode(value) : String(value);
    } catch {
      return String(value);
    }
  }

  /** @param {(text: string) => void} write */
  const printer = (write) => (/** @type {unknown[]} */ ...values) => write(values.map(show).join(" ") + "\n");
  const log = printer(bridge.stdout);
  const error = printer(bridge.stderr);

  /**
   * @param {string} name
   * @param {unknown} [argument]
   * @returns {unknown}
   */
  function call(name, argument) {
    const [ok, text] = bridge.call(String(name), encode(argument));
    if (!ok) throw new HostError(text);
    return parse(text);
  }

  Object.assign(globalThis, {
    args: parse(bridge.args),
    host: { call },
    HostError,
    console: { log, info: log, debug: log, warn: error, error },
  });

  return async (/** @type {unknown} */ completion) => {
    try {
      bridge.succeed(encode(await completion));
    } catch (thrown) {
      bridge.fail(thrown instanceof Error && thrown.stack ? thrown.stack : show(thrown));
    }
  };
});
