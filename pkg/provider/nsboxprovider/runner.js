// Runs one program for the host. The protocol is in ../internal/hostcall.
"use strict";

// The block keeps these names out of the program's global scope.
{
  const { readSync, writeSync } = require("node:fs");
  const { createRequire } = require("node:module");
  const { inspect } = require("node:util");
  const { Script } = require("node:vm");
  const { parse, stringify } = JSON;

  const SOCKET = 3;
  const HEADER_SIZE = 9;
  const MAX_FAILURE_CHARACTERS = 16000;

  class HostError extends Error {
    name = "HostError";
  }

  /**
   * @param {string} type
   * @param {string} text
   */
  const send = (type, text) => {
    const size = Buffer.byteLength(text);
    const frame = Buffer.allocUnsafe(HEADER_SIZE + size).fill(0, 0, HEADER_SIZE);
    frame.writeUInt32BE(size);
    frame[4] = type.charCodeAt(0);
    frame.write(text, HEADER_SIZE);
    for (let sent = 0; sent < frame.length; ) sent += writeSync(SOCKET, frame, sent);
  };

  /** @param {number} size */
  const readExactly = (size) => {
    const data = Buffer.allocUnsafe(size);
    for (let filled = 0; filled < size; ) {
      const count = readSync(SOCKET, data, filled, size - filled, null);
      if (count === 0) throw new HostError("the host has gone");
      filled += count;
    }
    return data;
  };

  const receive = () => {
    const header = readExactly(HEADER_SIZE);
    return { type: header.toString("latin1", 4, 5), text: readExactly(header.readUInt32BE()).toString() };
  };

  /** @param {unknown} value */
  const encode = (value) => stringify(value) ?? "null";

  /**
   * @param {string} name
   * @param {unknown} [argument]
   * @returns {unknown}
   */
  const call = (name, argument) => {
    send("C", `${name}\0${encode(argument)}`);
    const { type, text } = receive();
    if (type === "E") throw new HostError(text);
    return parse(text);
  };

  /**
   * Returns source as a script. If it has a top-level return or await, that is
   * the call of an async function with source as its body.
   * @param {string} source
   */
  const toScript = (source) => {
    const options = { filename: "<program>" };
    try {
      new Script(source, options);
      return source;
    } catch (error) {
      const wrapped = `(async () => {${source}\n})()`;
      try {
        new Script(wrapped, options);
        return wrapped;
      } catch {
        throw error;
      }
    }
  };

  let ending = { type: "X", text: "" };

  /**
   * @param {string} type
   * @param {unknown} thrown
   * @returns {never}
   */
  const fail = (type, thrown) => {
    const frameOutsideProgram = /\n +at .*(\[eval\]|node:).*/g;
    ending = { type, text: inspect(thrown).replace(frameOutsideProgram, "").slice(0, MAX_FAILURE_CHARACTERS) };
    return process.exit(1);
  };

  /** The first use of each of these is the slow one, so it happens while waiting. */
  const warmUp = () => {
    const { stdout } = process;
    const { write } = stdout;
    stdout.write = () => write.call(stdout, "");
    console.log(1, {});
    Reflect.deleteProperty(stdout, "write");
    encode(globalThis.eval(toScript("0")));
  };

  const main = async () => {
    const load = createRequire(`${process.cwd()}/`);
    Object.assign(globalThis, { host: { call }, HostError, require: load });
    for (const name of process.argv.splice(1).slice(1)) load(name);
    // Output that Node queues for a full pipe is lost at an abrupt end.
    for (const stream of [process.stdout, process.stderr]) Reflect.get(stream, "_handle")?.setBlocking(true);
    process.on("uncaughtException", (thrown) => fail("X", thrown));
    process.on("beforeExit", () => (ending.text ||= "the program's promise never settled"));
    process.on("exit", () => ending.text && send(ending.type, ending.text));
    warmUp();
    writeSync(SOCKET, "\n");

    const { text } = receive();
    const newline = text.indexOf("\n");
    let failure = "S";
    try {
      const script = toScript(text.slice(newline + 1));
      failure = "X";
      Object.assign(globalThis, { args: parse(text.slice(0, newline)) });
      // Unlike a Script, code in a global eval can use import().
      const value = await globalThis.eval(`${script}\n//# sourceURL=<program>`);
      ending = { type: "V", text: encode(value) };
    } catch (thrown) {
      fail(failure, thrown);
    }
  };

  main();
}
