// Runs each test that a module exports, in a fresh instance that is given no imports.
//
//     node run.mjs MODULE.wasm [PART OF A NAME]

import { readFileSync } from "node:fs";
import { runInNewContext } from "node:vm";

// A test that spins is stopped after this many milliseconds.
const timeout = 20_000;

const [path, filter = ""] = process.argv.slice(2);
const module = new WebAssembly.Module(readFileSync(path));
const tests = WebAssembly.Module.exports(module)
  .filter(({ kind, name }) => kind === "function" && !name.startsWith("harness_"))
  .map(({ name }) => name)
  .filter((name) => name.includes(filter));

function panicMessage({ memory, harness_message, harness_message_len }) {
  // An address past 2 GiB arrives as a negative number.
  return Buffer.from(memory.buffer, harness_message() >>> 0, harness_message_len()).toString();
}

let failed = 0;
for (const name of tests) {
  const { exports } = new WebAssembly.Instance(module, {});
  try {
    exports.harness_start();
    runInNewContext("test()", { test: exports[name] }, { timeout });
    console.log(`ok      ${name}`);
  } catch (error) {
    failed += 1;
    console.log(`FAILED  ${name}\n${panicMessage(exports) || error.stack}\n`);
  }
}
console.log(`${tests.length - failed} passed, ${failed} failed`);
process.exitCode = failed > 0 || tests.length === 0 ? 1 : 0;
