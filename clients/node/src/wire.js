// Requests and replies, with no I/O.

/** @import * as api from "./api.js" */

/** @type {(body: object) => Buffer} */
export const encode = (body) => Buffer.from(JSON.stringify(body));

/** @type {(text: string) => string} */
export function segment(text) {
  if (typeof text !== "string" || /^\.*$/.test(text)) throw new TypeError(`${JSON.stringify(text)} is not an id`);
  return encodeURIComponent(text);
}

/**
 * Adds those parameters that are neither undefined nor false.
 * @type {(route: string, parameters: Record<string, string | boolean | undefined>) => string}
 */
export function withQuery(route, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined && value !== false);
  return `${route}?${given.map(([name, value]) => `${name}=${encodeURIComponent(String(value))}`).join("&")}`;
}

/** @type {(ms?: number) => string | undefined} */
export const duration = (ms) => (ms === undefined ? undefined : `${Math.ceil(ms)}ms`);

/** @type {(content?: api.Content) => unknown} */
const encodeContent = (content) =>
  content instanceof Uint8Array ? { base64: Buffer.from(content).toString("base64") } : content;

/**
 * Returns a request's body, and the options that are the client's own.
 * @type {(program: api.Command | (api.Source & api.RunOptions), options?: api.RunOptions) => [object, api.ExecOptions]}
 */
export function programBody(program, options) {
  const source =
    typeof program === "string"
      ? { command: ["sh", "-c", program] }
      : Array.isArray(program)
        ? { command: program }
        : { language: program && "code" in program ? "python" : undefined, ...program };
  // An unknown option goes to the server, whose error names it.
  const { timeoutMs, stdin, files, onOutput, signal, ...rest } = /** @type {api.RunOptions} */ ({ ...source, ...options });
  if ("timeout" in rest) throw new TypeError("the option is timeoutMs");
  const contents = files && Object.fromEntries(Object.entries(files).map(([path, file]) => [path, encodeContent(file)]));
  return [{ ...rest, timeout: duration(timeoutMs), stdin: encodeContent(stdin), files: contents }, { onOutput, signal }];
}

/** @type {(text: string, base64?: string) => Buffer} */
export const exact = (text, base64) => (base64 ? Buffer.from(base64, "base64") : Buffer.from(text));

/** @type {(data: any) => api.Result} */
export function parseResult({ stdout = "", stderr = "", stdoutBase64, stderrBase64, files, denied, ...rest }) {
  const collected = Object.entries(files ?? {});
  return {
    ok: rest.reason === "exited" && rest.exitCode === 0,
    ...rest,
    stdout,
    stderr,
    stdoutBytes: exact(stdout, stdoutBase64),
    stderrBytes: exact(stderr, stderrBase64),
    denied: denied ?? [],
    files: Object.fromEntries(collected.filter(([, f]) => !f.error).map(([path, f]) => [path, exact("", f.base64)])),
    fileErrors: Object.fromEntries(collected.filter(([, f]) => f.error).map(([path, f]) => [path, f.error])),
  };
}

/** @type {(event: any) => {stream: api.Stream, text: string, data: Buffer}} */
export const parseOutput = ({ type, text, base64 }) => ({ stream: type, text, data: exact(text, base64) });

/** @type {(data: any) => api.Status} */
export const parseStatus = (data) => ({
  ...data,
  running: data.state === "running" || data.state === "starting",
  result: data.result && parseResult(data.result),
});

/** @type {(data: any) => api.Entry} */
export const parseEntry = (data) => ({ ...data, mode: parseInt(data.mode, 8) });
