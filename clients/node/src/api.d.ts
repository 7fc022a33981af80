// The package's interface. The sources implement these types.

/** The keys of a config file. Sizes are text such as "256M", and times are seconds or text such as "500ms". */
export interface Config {
  name?: string;
  projectDir?: string;
  workDir?: string;
  volumes?: (string | { source: string; target?: string; readOnly?: boolean })[];
  envs?: Record<string, string>;
  limits?: {
    cpu?: number;
    /** A bare number is GiB here and in `swap`, and MiB in `tmp` and `shm`. */
    mem?: string | number;
    swap?: string | number;
    tmp?: string | number;
    shm?: string | number;
    disk?: string;
    pids?: number;
    timeout?: string | number;
    cpuTime?: string | number;
    output?: string;
  };
  network?: {
    allowInternet?: boolean;
    allowLocalNetwork?: boolean;
    allowList?: string[];
    blockList?: string[];
    allowListen?: (string | number)[];
    dns?: string;
    uplink?: "auto" | "veth" | "relay";
  };
  runtime?: string | { language: string; version?: string; venv?: string; packages?: string[] };
  startCmd?: string;
  startArgs?: string[];
  autoStart?: boolean;
  noLog?: boolean;
  idleTimeout?: string | number;
  extraOptions?: string[];
  seccomp?: string;
  rootfs?: string;
  image?: string;
  overlay?: boolean;
  from?: string;
  secrets?: string[];
  gpu?: string;
  devices?: string[];
  cgroupParent?: string;
}

export type Content = string | Uint8Array;
export type Stream = "stdout" | "stderr";

/** A program and its arguments, or one string for `sh -c`. */
export type Command = string | readonly string[];

export interface SpawnOptions {
  env?: Record<string, string>;
  cwd?: string;
  timeoutMs?: number;
}

export interface ExecOptions extends SpawnOptions {
  stdin?: Content;
  /** Written first. */
  files?: Record<string, Content>;
  /** Paths to read afterwards. */
  collect?: string[];
  /** Takes the output as it comes, which then stays out of the result. */
  onOutput?: (output: { stream: Stream; text: string; data: Uint8Array }) => unknown;
  /** Ends the program. */
  signal?: AbortSignal;
}

export interface RunOptions extends ExecOptions {
  config?: Config;
}

/** Source code, in Python unless `language` says otherwise. */
export interface Source {
  code: string;
  language?: string;
  args?: string[];
}

/** How a program ended. In `stdout` and `stderr`, what is not UTF-8 is U+FFFD. */
export interface Result {
  /** It exited with 0. */
  ok: boolean;
  reason: "exited" | "signaled" | "timeout" | "cpu_time" | "oom" | "output_limit" | "killed" | "lost";
  exitCode: number;
  signal?: string;
  stdout: string;
  stderr: string;
  stdoutBytes: Uint8Array;
  stderrBytes: Uint8Array;
  wallMs: number;
  cpuMs: number;
  peakMemoryBytes: number;
  enforced: string[];
  denied: { kind: string; target: string; count: number; hint?: string }[];
  /** The collected files. `fileErrors` says why any other could not be read. */
  files: Record<string, Uint8Array>;
  fileErrors: Record<string, string>;
}

export interface Status {
  id: string;
  name?: string;
  state: string;
  running: boolean;
  usage?: { cpuMs: number; memoryBytes: number; peakMemoryBytes: number; pids: number };
  /** Present once it has ended. */
  result?: Result;
}

export interface Cell {
  stdout: string;
  stderr: string;
  /** The repr of the last expression. */
  value: string | null;
  /** A PNG of each figure. */
  images: Uint8Array[];
  error: {
    reason: "exception" | "timeout" | "cpu_time" | "oom" | "crashed";
    name: string;
    message: string;
    traceback: string;
  } | null;
  stateLost: boolean;
  truncated: boolean;
}

export interface Entry {
  name: string;
  type: "file" | "dir" | "symlink" | "special";
  size: number;
  mode: number;
  modified: string;
}

export interface Match {
  path: string;
  line: number;
  text: string;
  before?: string[];
  after?: string[];
}

export interface Change {
  path: string;
  kind: string;
  conflict?: boolean;
  /** Why a commit leaves it out, if it does. */
  held?: string;
}

/** A path is absolute, or relative to the sandbox's working directory. */
export interface Files {
  /** `maxBytes`, 256 MiB by default, keeps a workload from filling this process's memory. */
  read(path: string, options?: { maxBytes?: number }): Promise<Uint8Array>;
  readText(path: string): Promise<string>;
  /** Creates the parents too. */
  write(path: string, content: Content, options?: { append?: boolean; mode?: number }): Promise<void>;
  upload(local: string, path: string, options?: { mode?: number }): Promise<void>;
  /** `local` changes only once all has arrived. `maxBytes` is 16 GiB by default. */
  download(path: string, local: string, options?: { maxBytes?: number }): Promise<void>;
  stat(path: string): Promise<Entry>;
  list(path?: string): Promise<{ entries: Entry[]; truncated: boolean }>;
  mkdir(path: string): Promise<void>;
  remove(path: string, options?: { recursive?: boolean }): Promise<void>;
  /** `old` must occur, and only once without `replaceAll`. Resolves to how often it did. */
  edit(path: string, old: string, replacement: string, options?: { replaceAll?: boolean }): Promise<number>;
  /** `pattern` is an RE2 expression. */
  search(
    pattern: string,
    options?: { path?: string; glob?: string; ignoreCase?: boolean; before?: number; after?: number; limit?: number },
  ): Promise<{ matches: Match[]; truncated: boolean }>;
}

/** Something that runs until it ends or is killed. */
export interface Job {
  readonly id: string;
  status(): Promise<Status>;
  /** Waits for the end. If `ms` pass first, the status is still `running`. */
  wait(ms?: number): Promise<Status>;
  /** Ends it, or only sends a signal such as "SIGTERM". */
  kill(signal?: string): Promise<Status>;
  /** The output so far. */
  logs(stream?: Stream): Promise<string>;
  /** The output, from its start to its end. */
  follow(stream?: Stream): AsyncIterable<Uint8Array>;
}

/** A sandbox whose files and processes last between calls. Disposing of it removes it. */
export interface Sandbox extends Job, AsyncDisposable {
  readonly name: string;
  /** Works for this sandbox alone. Only `start` learns it. */
  readonly token: string | undefined;
  readonly files: Files;
  /** A timeout ends the program and spares the sandbox. */
  exec(program: Command | (Source & ExecOptions), options?: ExecOptions): Promise<Result>;
  /** Starts a command in the background. */
  spawn(command: Command, options?: SpawnOptions): Promise<Job>;
  jobs(): Promise<Job[]>;
  /** Runs a cell of Python. Its variables last until the next. */
  python(code: string, options?: { timeoutMs?: number; signal?: AbortSignal }): Promise<Cell>;
  resetPython(): Promise<void>;
  diff(): Promise<Change[]>;
  patch(): Promise<Uint8Array>;
  commit(options?: { git?: boolean; force?: boolean }): Promise<{ applied: Change[]; held: Change[] }>;
  snapshot(name: string): Promise<void>;
  /** Ends the sandbox and deletes its record, unless it is gone already. */
  remove(): Promise<void>;
}

export interface ClientOptions {
  /** By default $NSBOX_URL. With neither, the first call starts a private server. */
  url?: string;
  /** By default $NSBOX_TOKEN. */
  token?: string;
  /** More flags of `nsbox serve`, for a private server. */
  flags?: string[];
  /** The certificates to trust, as PEM. */
  ca?: string | Uint8Array;
  /** How often to send again what a busy server did not run. By default 3. */
  retries?: number;
}

export class Client implements AsyncDisposable {
  constructor(options?: ClientOptions);
  /** Runs a program in a fresh sandbox. One that fails is a result, not a rejection. */
  run(program: Command | (Source & RunOptions), options?: RunOptions): Promise<Result>;
  /** Starts a long-lived sandbox. Without a `startCmd` it idles until it is removed or expires. */
  start(config?: Config): Promise<Sandbox>;
  fetch(id: string): Promise<Sandbox>;
  /** The sandboxes that have this name, or all. */
  query(name?: string): Promise<Sandbox[]>;
  /** Calls any route that takes and returns JSON. */
  request(method: string, route: string, body?: object): Promise<unknown>;
  /** Ends the calls in flight, and a private server with its sandboxes. */
  close(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}

/**
 * `code` is the server's name for why it refused, such as "denied" or "not_found". It is "transport", with a
 * `status` of 0, if the server could not be started or reached, or its reply was cut.
 */
export class NsboxError extends Error {
  constructor(status: number, code: string, message: string, cause?: unknown);
  readonly status: number;
  readonly code: string;
}

// These use one client that the whole process shares.
export const run: Client["run"];
export const start: Client["start"];
export const fetch: Client["fetch"];
export const query: Client["query"];
