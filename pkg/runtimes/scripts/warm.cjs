// Holds an interpreter ready for its one program; see warm.go for the protocol.
// `node -e` loads it, so the globals of an evaluated program are already there.
// @ts-check
"use strict";

const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const util = require("node:util");
const vm = require("node:vm");

const CHANNEL = 3;
const READY = "\0ready\0";
const globals = /** @type {Record<string, any>} */ (globalThis);
const buffer = Buffer.alloc(1 << 18);

/** @returns {string[]} */
function receive() {
  let data = Buffer.alloc(0);
  while (data.length < 4 || data.length < 4 + data.readUInt32BE(0)) {
    const count = fs.readSync(CHANNEL, buffer);
    if (count === 0) process.exit(1);
    data = Buffer.concat([data, buffer.subarray(0, count)]);
  }
  return data.toString("utf8", 4).split("\0").slice(0, -1);
}

/**
 * Node caches how modules resolve, so these must not change while it waits.
 * @returns {string}
 */
function resolutionState() {
  return ["package.json", "node_modules"].map((name) => fs.statSync(name, { throwIfNoEntry: false })?.ctimeMs).join();
}

/**
 * @param {string} code
 * @returns {(() => void) | undefined} what schedules the program, unless it needs a cold run
 */
function prepareCode(code) {
  // `node -e` has rules of its own for these two, and for what is not a script.
  if (/\bimport\s*[(.]|\bcrypto\b/.test(code)) return undefined;
  let script;
  try {
    script = new vm.Script(code, { filename: "[eval]" });
  } catch {
    return undefined;
  }
  const evaluated = globals.module;
  process.execArgv = ["-e", code];
  Object.defineProperty(process, "_eval", { value: code });
  return () => {
    // Each is a tick of its own, so that no frame of this file is on the stack.
    process.nextTick(Reflect.set, globals, "module", evaluated);
    process.nextTick(script.runInThisContext.bind(script));
    process.nextTick(Reflect.set, globals, "module", Module);
  };
}

/**
 * @param {string} file
 * @returns {(() => void) | undefined}
 */
function prepareFile(file) {
  const absolute = path.resolve(file);
  if (!fs.statSync(absolute, { throwIfNoEntry: false })?.isFile() || fs.realpathSync(absolute) in require.cache) return undefined;
  process.argv.splice(1, 0, absolute);
  process.execArgv = [];
  Reflect.deleteProperty(process, "_eval");
  return () => {
    process.nextTick(() => {
      const everywhere = ["console", "process"];
      if (parseInt(process.versions.node, 10) >= 19) everywhere.push("crypto");
      for (const name of [...Module.builtinModules, "require", "exports", "__filename", "__dirname"]) {
        if (!everywhere.includes(name)) Reflect.deleteProperty(globals, name);
      }
    });
    process.nextTick(Module.runMain, absolute);
  };
}

function waitForProgram() {
  fs.rmSync(__dirname, { recursive: true });
  const modules = receive();
  try {
    for (const name of modules) globals.require(name);
  } catch (error) {
    console.error(String(error));
    process.exit(1);
  }
  Reflect.deleteProperty(require.cache, __filename);
  globals.module.children.length = 0;
  const state = resolutionState();
  // What is written now is dropped, and the first use of each is the slow one.
  console.log(util.format("%s %d", "", 1), {});
  new vm.Script("0").runInThisContext();
  fs.writeSync(1, READY);
  fs.writeSync(2, READY);
  fs.writeSync(CHANNEL, "r");

  const [file = "", code = "", streams = "", count, ...rest] = receive();
  const env = rest.splice(0, Number(count));
  process.argv.push(...rest);
  // A module may have read any variable as it loaded.
  const stale = (modules.length > 0 && env.length > 0) || state !== resolutionState();
  const schedule = stale ? undefined : file ? prepareFile(file) : prepareCode(code);
  if (!schedule) process.exit(0);
  for (const entry of env) {
    const split = entry.indexOf("=");
    process.env[entry.slice(0, split)] = entry.slice(split + 1);
  }
  // Node has no dup2, but an open takes the lowest free descriptor.
  for (const [fd, stream] of [...streams].entries()) {
    if (stream === "-") continue;
    fs.closeSync(fd);
    fs.openSync(stream === "o" ? "/proc/self/fd/1" : "/dev/null", fd === 0 ? "r" : "w");
  }
  fs.writeSync(CHANNEL, "y");
  fs.closeSync(CHANNEL);
  schedule();
}

waitForProgram();
