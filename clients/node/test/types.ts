// Only compiled: what a TypeScript user writes passes, and mistakes do not.
import { Client, run, start } from "nsbox";

export async function usage(): Promise<string> {
  await using client = new Client({ url: "unix:/run/nsbox.sock" });
  await using box = await client.start({ name: "job", limits: { mem: "256M" } });
  const { result } = await box.wait(1000);
  // @ts-expect-error: the key is "mem"
  await start({ limits: { memory: "256M" } });
  // @ts-expect-error: the option is timeoutMs
  await run(["true"], { timeout: 5 });
  return result?.reason ?? (await run({ code: "print(1)", timeoutMs: 500 })).stdout;
}
