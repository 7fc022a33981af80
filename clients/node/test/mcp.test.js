// The MCP server, through the official TypeScript client.
import assert from "node:assert/strict";
import { test } from "node:test";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

import { eventually, isRunning, token, uniqueSleep, withServer } from "./helpers.js";

async function connect(transport) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(transport);
  return client;
}

const overHTTP = (url, bearer) =>
  new StreamableHTTPClientTransport(new URL(`${url}/mcp`), { requestInit: { headers: { authorization: `Bearer ${bearer}` } } });

async function call(client, name, args) {
  const { content, isError = false } = await client.callTool({ name, arguments: args });
  return { isError, content, text: content.map((part) => part.text ?? "").join("") };
}

// Leaves a background command that has marker as its argument.
async function useEveryTool(client, marker) {
  const succeeds = async (name, args, pattern = /./) => {
    const result = await call(client, name, args);
    assert(!result.isError, result.text);
    assert.match(result.text, pattern);
    return result;
  };
  const { tools } = await client.listTools();
  assert.deepEqual(
    tools.map(({ name }) => name).sort(),
    ["delete_file", "edit_file", "list_files", "python", "read_file", "search_files", "shell", "write_file"],
  );
  await succeeds("write_file", { path: "d/a.txt", content: "one 雪\n" });
  await succeeds("edit_file", { path: "d/a.txt", old: "one", new: "two" });
  await succeeds("read_file", { path: "d/a.txt" }, /two 雪/);
  await succeeds("shell", { command: "cat a.txt", cwd: "d" }, /two 雪/);
  await succeeds("list_files", { path: "d" }, /a\.txt/);
  await succeeds("search_files", { pattern: "tw." }, /a\.txt/);
  await succeeds("delete_file", { path: "d", recursive: true });
  assert((await call(client, "read_file", { path: "d/a.txt" })).isError);

  await succeeds("python", { code: "x = 6" });
  await succeeds("python", { code: "x * 7" }, /42/);
  assert.match((await call(client, "python", { code: "1 / 0" })).text, /ZeroDivisionError/);
  const plot = "class Plot:\n    def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\n'\nPlot()";
  const image = (await succeeds("python", { code: plot })).content.find(({ type }) => type === "image");
  assert.deepEqual([image.mimeType, image.data], ["image/png", "iVBORw0KGgo="]);

  await succeeds("shell", { command: `sleep ${marker}`, background: true });
  await eventually(() => isRunning(marker));
}

test("over stdio", async () => {
  const marker = uniqueSleep();
  const client = await connect(new StdioClientTransport({ command: "nsbox", args: ["mcp"], env: process.env }));
  await useEveryTool(client, marker).finally(() => client.close());
  await eventually(() => !isRunning(marker));
});

test("over streamable HTTP, with a sandbox for each session", () =>
  withServer(async (url) => {
    await assert.rejects(connect(overHTTP(url, "wrong")), { code: 401 });
    const marker = uniqueSleep();
    const transports = [overHTTP(url, token), overHTTP(url, token)];
    const [first, second] = await Promise.all(transports.map(connect));
    try {
      await useEveryTool(first, marker);
      assert.match((await call(second, "python", { code: "x" })).text, /NameError/);
      await Promise.all(transports.map((transport) => transport.terminateSession()));
      await eventually(() => !isRunning(marker));
    } finally {
      await Promise.all([first.close(), second.close()]);
    }
  }));
