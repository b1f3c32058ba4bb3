// The scripts of this folder are joined in the order of their names. Data reaches the page as text nodes only.
"use strict";

const byId = (id) => document.getElementById(id);
const load = (name) => JSON.parse(byId(`${name}-data`).textContent);
const overview = load("overview");
const results = load("results");
const { tests, attempts, outcomes } = results;
const testCount = tests.id.length;
const isRed = outcomes.map((outcome) => results.red.includes(outcome));

// A test's attempts are those from firstAttempt[test] up to firstAttempt[test + 1].
const firstAttempt = new Uint32Array(testCount + 1);
const testMs = new Float64Array(testCount);
for (let test = 0, attempt = 0; test < testCount; test++) {
  firstAttempt[test + 1] = attempt + tests.attempts[test];
  for (; attempt < firstAttempt[test + 1]; attempt++) testMs[test] += attempts.ms[attempt];
}

let logs = null;
function logText(path) {
  logs ??= new Map(Object.entries(load("logs")));
  return logs.get(path);
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const number = (value) => value.toLocaleString("en-US");
const counted = (size, noun, plural = `${noun}s`) => `${number(size)} ${size === 1 ? noun : plural}`;
const OUTCOME_WORDS = { timeout: "timed out", "not-run": "not run", xfailed: "failed as expected", xpassed: "passed unexpectedly" };
const inWords = (outcome) => OUTCOME_WORDS[outcome] ?? outcome;
const span = (className, ...children) => make("span", { className }, ...children);
const paragraph = (className, text) => text && make("p", { className }, text);
const pre = (text) => text && make("pre", { tabIndex: 0 }, text);
const titled = (title, text) => (text ? [make("h3", {}, title), pre(text)] : []);

// In rocm-ci's own sentences, backticks mark code. Those that a sentence quotes from a test stay as they are.
const fromTests = [...results.messages, ...results.ids].filter((text) => text.includes("`")).join("\n");
const prose = (text) => text && span("", text.split(/(`[^`]+`)/).map((part, index) =>
  (index % 2 && !fromTests.includes(part) ? make("code", {}, part.slice(1, -1)) : part)));

function commandView(title, text) {
  if (!text) return [];
  const [shown, button] = [pre(text), make("button", { ariaLive: "polite" }, "Copy")];
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch { // A page that is served without TLS has no clipboard.
      getSelection().selectAllChildren(shown);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
  return [make("h3", {}, title), make("div", { className: "command" }, shown, button)];
}

function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120e3) return `${(ms / 1e3).toFixed(1)} s`;
  return ms < 7200e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

// What the reader has changed, which the address keeps: folds by their names, and the lengths of lists.
const view = { open: new Set(), closed: new Set(), shown: new Map() };

// What a fold holds is made when it first opens.
function fold(name, summary, content, startsOpen = false) {
  const open = view.open.has(name) || (startsOpen && !view.closed.has(name));
  const onclick = () => {
    view.open[element.open ? "delete" : "add"](name);
    view.closed[element.open && startsOpen ? "add" : "delete"](name);
    remember({ inPlace: true });
  };
  const element = make("details", { open }, make("summary", { onclick }, summary));
  element.dataset.name = name;
  const fill = () => element.children.length === 1 && element.append(make("div", {}, content()));
  if (open) fill();
  else element.addEventListener("toggle", fill, { once: true });
  return element;
}

// A list that grows by `size` at a time. An item that is open shows wherever it ranks.
function paged(name, items, render, size, isOpen = () => false, list = make("div", {})) {
  const length = view.shown.get(name) ?? size;
  const shown = items.filter((item, rank) => rank < length || isOpen(item));
  const onclick = () => {
    view.shown.set(name, length + size);
    paged(name, items, render, size, isOpen, list).children[length].querySelector("summary")?.focus();
    remember({ inPlace: true });
  };
  list.replaceChildren(...shown.map(render));
  const left = items.length - shown.length;
  if (left) list.append(make("button", { className: "more", onclick }, `Show more (${number(left)} left)`));
  return list;
}

function logView(path) {
  if (!path) return [];
  const text = logText(path);
  const href = `./${path.split("/").map((part) => encodeURIComponent(part.toWellFormed?.() ?? part)).join("/")}`;
  const missing = text === undefined && "This log did not fit in the page. It is in the results folder: ";
  return [pre(text), make("p", { className: "muted" }, missing, make("a", { href }, path))];
}
