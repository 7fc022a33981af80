// The installed client against a real server. test/integration/clients_test.go runs these.
import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";

import { Client, fetch, NsboxError, query, run, start } from "nsbox";

import { directory, eventually, isRunning, token, uniqueSleep, withServer } from "./helpers.js";

const everyByte = Buffer.from([...Array(256).keys()]);

test("code, a shell line and an argv run", async () => {
  assert.equal((await run({ code: "print(6 * 7)" })).stdout, "42\n");
  assert.equal((await run("echo $A; pwd", { env: { A: "$b 雪" }, cwd: "/tmp" })).stdout, "$b 雪\n/tmp\n");
  assert.equal((await run(["echo", "$HOME;"])).stdout, "$HOME;\n");
  assert.equal((await run({ command: ["echo", "as over HTTP"] })).stdout, "as over HTTP\n");
});

test("bytes survive", async () => {
  const result = await run("cat - a/in | tee out", { stdin: everyByte, files: { "a/in": "x" }, collect: ["out", "no"] });
  const want = Buffer.concat([everyByte, Buffer.from("x")]);
  assert.deepEqual([result.stdoutBytes, result.files, Object.keys(result.fileErrors)], [want, { out: want }, ["no"]]);
});

test("calls overlap, and large replies arrive whole", async () => {
  const sizes = [0, 1, 5000, 70_000, 2_000_000];
  const results = await Promise.all(sizes.map((size) => run(`yes | head -c ${size}`)));
  assert.deepEqual(results.map(({ stdout }) => stdout.length), sizes);
});

test("a failure is a result, and a refusal an error", async () => {
  const { ok, reason, stdout } = await run("echo early; sleep 60", { timeoutMs: 300 });
  assert.deepEqual([ok, reason, stdout], [false, "timeout", "early\n"]);
  await assert.rejects(run(["no-such-program"]), (error) => error instanceof NsboxError && error.status === 422);
  await assert.rejects(start({ limitz: {} }), { code: "invalid", message: /limitz/ });
  await assert.rejects(new Client().request("GET", "/healthz HTTP/1.1\r\nX: 1"), /bad request/);
  await assert.rejects(run("true", { timeout: 5 }), /timeoutMs/);
  await assert.rejects(fetch("../../healthz"), { code: "not_found" });
});

test("output streams, and an abort ends the run", async () => {
  const seen = [];
  assert.equal((await run("printf '\\377'; exit 3", { onOutput: (output) => seen.push(output) })).exitCode, 3);
  assert.deepEqual(seen, [{ stream: "stdout", text: "\ufffd", data: Buffer.from([255]) }]);

  const marker = uniqueSleep();
  const abort = new AbortController();
  const onOutput = () => eventually(() => isRunning(marker)).then(() => abort.abort());
  await assert.rejects(run(`echo up; sleep ${marker}`, { onOutput, signal: abort.signal }), { name: "AbortError" });
  await eventually(() => !isRunning(marker));
});

test("start, fetch, query, status, wait and kill", async () => {
  const box = await start({ name: "a b&c", startCmd: "sh", startArgs: ["-c", "echo up; sleep 60"] });
  assert.deepEqual((await query("a b&c")).map(({ id }) => id), [box.id]);
  for await (const chunk of box.follow()) {
    assert.equal(chunk.toString(), "up\n");
    break;
  }
  assert((await (await fetch(box.id)).wait(50)).running);
  await box.kill();
  assert.deepEqual([(await box.wait()).result.reason, await box.logs()], ["killed", "up\n"]);
  await box[Symbol.asyncDispose]();
  await box.remove();
  await assert.rejects(box.status(), { code: "not_found" });
});

test("jobs and Python", async () => {
  const box = await start();
  const job = await box.spawn("until [ -e go ]; do sleep 0.01; done; echo went >&2; exit 4");
  assert((await job.status()).running);
  assert.equal((await box.python("x = 6; _ = open('go', 'w')")).error, null);
  assert.deepEqual([(await job.wait()).result.exitCode, await job.logs("stderr")], [4, "went\n"]);
  assert.deepEqual((await box.jobs()).map(({ id }) => id), [job.id]);
  assert.equal((await box.python("x * 7")).value, "42");
  await box.resetPython();
  assert.equal((await box.python("x")).error.name, "NameError");
});

test("files", async (t) => {
  const { files } = await start();
  const name = "d/雪 &?#%+.txt";
  await files.write(name, "one\n", { mode: 0o600 });
  await files.write(name, Buffer.from("two\n"), { append: true });
  assert.equal(await files.edit(name, "two", "three"), 1);
  assert.equal(await files.readText(name), "one\nthree\n");
  assert.deepEqual([(await files.stat(name)).mode, (await files.list("d")).entries[0].name], [0o600, name.slice(2)]);
  assert.equal((await files.search("THR", { ignoreCase: true })).matches[0].line, 2);
  await files.mkdir("d/e/f");
  await files.remove("d", { recursive: true });
  await assert.rejects(files.read(name), { code: "not_found" });

  const [local, data] = [directory(t), randomBytes(3 << 20)];
  writeFileSync(`${local}/in`, data);
  await files.upload(`${local}/in`, "big");
  await files.download("big", `${local}/out`);
  await assert.rejects(files.download("big", `${local}/out`, { maxBytes: 1 << 20 }), { code: "too_large" });
  assert.deepEqual(readdirSync(local), ["in", "out"]);
  assert(readFileSync(`${local}/out`).equals(data));
});

test("a private server takes any config", async (t) => {
  const projectDir = directory(t);
  const box = await start({ projectDir, overlay: true, limits: { mem: 3 } });
  await box.exec("echo new >file", { timeoutMs: 3_600_000 });
  assert.deepEqual((await box.diff()).map(({ path }) => path), ["file"]);
  assert.match((await box.patch()).toString(), /\+new/);
  assert.equal((await box.commit()).applied.length, 1);
  assert.equal(readFileSync(`${projectDir}/file`, "utf8"), "new\n");
});

test("a server on TCP keeps its token and ceiling", () =>
  withServer(async (url) => {
    await assert.rejects(new Client({ url }).run("true"), { code: "unauthorized" });
    const client = new Client({ url: `${url}/`, token: `${token}\n` });
    const box = await client.start();
    const tenant = new Client({ url, token: box.token });
    assert.equal((await (await tenant.fetch(box.id)).exec("echo hi")).stdout, "hi\n");
    await assert.rejects(client.start({ projectDir: "/etc" }), { code: "denied" });
    await box.remove();
  }));

test("a private server lets its parent exit, and dies with it", async () => {
  const marker = uniqueSleep();
  const script = (rest) => [
    "--input-type=module",
    "-e",
    `import { start } from "nsbox"; await start({ startCmd: "sleep", startArgs: ["${marker}"] }); ${rest}`,
  ];
  assert.equal(spawnSync(process.execPath, script(""), { timeout: 30_000 }).status, 0);
  await eventually(() => !isRunning(marker));
  const parent = spawn(process.execPath, script("process.stdin.resume()"));
  await eventually(() => isRunning(marker));
  parent.kill("SIGKILL");
  await eventually(() => !isRunning(marker));
});

test("a failure to start names the cause", async () => {
  const client = new Client({ flags: ["--no-such-flag"] });
  await assert.rejects(client.query(), { code: "transport", message: /no-such-flag/ });
  await client.close();
  await assert.rejects(client.query(), /closed/);
  await assert.rejects(new Client({ url: "unix:/no/such" }).query(), { code: "transport", message: /\/no\/such/ });
});

test("only what did not run is sent again", async (t) => {
  let requests = 0;
  const server = createServer((request, reply) => {
    if (++requests > 2) return request.socket.destroy();
    reply.writeHead(429, { "retry-after": "0" }).end('{"error": {"code": "busy", "message": "full"}}');
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close());
  await assert.rejects(new Client({ url: `http://127.0.0.1:${server.address().port}` }).run("true"), { code: "transport" });
  assert.equal(requests, 3);
});
