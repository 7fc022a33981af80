import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

export const token = "t".repeat(32);
export const uniqueSleep = () => `600.${process.hrtime.bigint()}`;
export const isRunning = (marker) => spawnSync("pgrep", ["-fx", `sleep ${marker}`]).status === 0;

export async function eventually(condition) {
  for (const deadline = Date.now() + 30_000; !condition(); await sleep(10)) assert(Date.now() < deadline, "gave up waiting");
}

export function directory(t) {
  const path = mkdtempSync(join(tmpdir(), "nsbox-node-"));
  t.after(() => rmSync(path, { recursive: true }));
  return path;
}

/** Runs body with the URL of a server on TCP. */
export async function withServer(body) {
  const env = { ...process.env, NSBOX_TOKEN: token };
  const server = spawn("nsbox", ["serve", "--listen", "127.0.0.1:0"], { env, stdio: ["ignore", "pipe", "ignore"] });
  const ended = once(server, "exit");
  try {
    for await (const line of createInterface(server.stdout)) return await body(JSON.parse(line).url);
    assert.fail("the server did not start");
  } finally {
    server.kill();
    await ended;
  }
}
