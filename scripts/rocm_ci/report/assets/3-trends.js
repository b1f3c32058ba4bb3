// The history: a bar for each run, ending with this one, and the flakiest tests.

const MEASURES = [["red", "Failures", "red"], ["skipped", "Skipped tests", "skipped"], ["gpuHours", "GPU hours", "green"]];
const STOPS = { setup: "setup failed", build: "build failed", install: "install failed", cancelled: "cancelled" };

const whyIncomplete = (run) => !run.complete && (STOPS[run.stoppedBy] ?? "not all ran");
const dateOf = (run, format) => (run.date ? new Date(run.date * 1000).toLocaleString("en-GB", { ...format, timeZone: "UTC" }) : "");
const runName = (run) => [run.date && `${dateOf(run, { dateStyle: "medium", timeStyle: "short" })} UTC`, run.commit].filter(Boolean).join(" · ");

// The totals of a run that was stopped say nothing about the code.
const valueOf = (run, key) => (run.stoppedBy ? "" : number(run[key]));

function trendView(runs, [key, name, colour]) {
  const most = Math.max(0, ...runs.filter((run) => !run.stoppedBy).map((run) => run[key]));
  const column = (run) => {
    const bar = !run.stoppedBy && make("i", {});
    if (bar) bar.style.height = `${most && (40 * run[key]) / most}px`;
    return make("div", { title: runName(run), className: run.complete ? "" : "incomplete" },
      span("value", [valueOf(run, key), whyIncomplete(run)].filter(Boolean).join(", ")),
      bar,
      make("time", {}, dateOf(run, { day: "numeric", month: "short" })));
  };
  return [make("h3", {}, name), make("div", { className: "chart" }, make("div", { className: `bars ${colour}` }, runs.map(column)))];
}

function runsTable(runs) {
  const titles = ["Run", "Tests", ...MEASURES.map(([, name]) => name)];
  const row = (run, age) => make("tr", {},
    make("th", { scope: "row" }, runName(run), !age && span("tag muted", "this run"), !run.complete && span("tag flaky", whyIncomplete(run))),
    ["tests", ...MEASURES.map(([key]) => key)].map((key) => make("td", {}, valueOf(run, key))));
  const head = make("tr", {}, titles.map((title) => make("th", { scope: "col" }, title)));
  return make("div", { className: "scroll" }, make("table", {}, head, [...runs].reverse().map(row)));
}

function flakyView({ test, counts: [flaky, runs], rule }) {
  const onclick = (event) => {
    event.preventDefault();
    event.stopPropagation();
    showTest(test);
  };
  const link = make("a", { href: `#${new URLSearchParams({ open: testName(test) })}`, onclick }, testId(test));
  const summary = [
    make("b", { className: "flaky" }, `${flaky} of ${counted(runs, "run")}`),
    make("code", { className: "main" }, link),
    span("muted", results.groups[tests.group[test]].join(" · ")),
  ];
  return fold(testName(test, "flaky"), summary, () => commandView("As a known issue", rule));
}

function trendsView({ runs, flakiest }) {
  return [
    ...MEASURES.filter(([key]) => key === "red" || runs.some((run) => run[key])).flatMap((measure) => trendView(runs, measure)),
    fold("runs", `Each run (${number(runs.length)})`, () => runsTable(runs)),
    flakiest.length ? make("h3", {}, "Flaky tests: how often each both failed and passed at one commit") : "",
    ...flakiest.map(flakyView),
  ];
}
