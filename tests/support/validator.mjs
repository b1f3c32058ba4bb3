// Runs GitHub's own validator. Usage: node validator.mjs LIBRARY CHECKOUT FILE...
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [library, checkout, ...files] = process.argv.slice(2);
const { validate, registerLogger, TextDocument, parse, stringify } = await import(pathToFileURL(library));

function fault(text) {
  console.log(text);
  process.exitCode = 1;
}

function read(path) {
  const content = readFileSync(join(checkout, path), "utf8");
  // The validator lets any input pass for an action that declares none.
  const bare = path.endsWith("action.yml") && !parse(content).inputs;
  return bare ? `${content}\ninputs: {}\n` : content;
}

const config = {
  fileProvider: {
    async getFileContent({ repository = "rocm-ci", path }) {
      if (repository !== "rocm-ci") throw new Error("not in this checkout");
      return { name: path, content: read(path) };
    },
  },
  actionsMetadataProvider: {
    async fetchActionMetadata({ name, path = "" }) {
      if (name !== "rocm-ci") return {}; // Others' actions cannot be read offline.
      try {
        return parse(read(join(path, "action.yml")));
      } catch {
        return undefined;
      }
    },
  },
};

// The validator follows step ids and inputs only in workflows, so an action's steps are also checked as a job.
function asWorkflow({ inputs, outputs, runs }) {
  const each = (things, make) => Object.fromEntries(Object.entries(things ?? {}).map(([k, v]) => [k, make(v)]));
  const job = { "runs-on": "any", outputs: each(outputs, (output) => output.value), steps: runs.steps };
  return stringify({ on: { workflow_call: { inputs: each(inputs, () => ({ type: "string" })) } }, jobs: { job } });
}

async function check(name, text, place) {
  // A crash inside the validator is only logged, and would look like a clean file.
  registerLogger({ error: (message) => fault(`${name}: ${message}`), warn() {}, info() {}, log() {} });
  const document = TextDocument.create(pathToFileURL(name).href, "yaml", 1, text);
  // Warnings count, since a wrong step id is only that. Severities 3 and 4 are remarks.
  for (const { severity = 1, range, message } of await validate(document, config)) {
    if (severity <= 2) fault(`${place(range.start.line + 1)}: ${message}`);
  }
}

for (const file of files) {
  const text = readFileSync(file, "utf8");
  await check(file, text, (line) => `${file}:${line}`);
  if (file.endsWith("/action.yml")) await check(`${file}.job`, asWorkflow(parse(text)), () => file);
}
