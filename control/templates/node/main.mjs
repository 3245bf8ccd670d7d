import { readdir, writeFile } from "node:fs/promises";

const names = await readdir("/inputs");
console.log(`Hello from the sandbox. Inputs: ${names.join(", ") || "none"}`);
await writeFile("/out/hello.txt", "Files left in /out are the run's outputs.\n");
await fetch(`${process.env.OPENCHIA_API}/openchia/v1/result`, {
  method: "POST",
  body: JSON.stringify({ inputs: names }),
});
