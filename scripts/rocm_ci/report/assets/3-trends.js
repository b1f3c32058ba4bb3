// The history: a bar for each run, ending with this one, and the flakiest tests.

const MEASURES = [["red", "Red tests", "red"], ["skipped", "Skips", "skipped"], ["gpuHours", "GPU hours", "green"]];

function runName(run) {
  const date = run.date && new Date(run.date * 1000).toJSON()?.slice(0, 16).replace("T", " ");
  return [date && `${date} UTC`, run.commit].filter(Boolean).join(" · ");
}

function trendView(runs, [key, name, colour]) {
  const most = Math.max(...runs.map((run) => run[key]));
  const bars = runs.map((run) => {
    const bar = make("i", {});
    bar.style.height = `${most && (100 * run[key]) / most}%`;
    return make("span", { title: `${runName(run)}: ${number(run[key])}` }, bar);
  });
  return make("div", {},
    make("h3", {}, `${name}: ${number(runs.at(-1)[key])} now, ${number(most)} at most`),
    make("div", { className: `bars ${colour}`, ariaHidden: "true" }, bars));
}

function runsTable(runs) {
  const titles = ["Run", "Tests", ...MEASURES.map(([, name]) => name)];
  const row = (run, age) => make("tr", {},
    make("th", { scope: "row" }, runName(run), !age && span("tag muted", "this run")),
    ["tests", ...MEASURES.map(([key]) => key)].map((key) => make("td", {}, number(run[key]))));
  const head = make("tr", {}, titles.map((title) => make("th", { scope: "col" }, title)));
  return make("div", { className: "scroll" }, make("table", {}, head, [...runs].reverse().map(row)));
}

function flakyView({ id, rate, place, rule }) {
  const summary = [make("b", { className: "count flaky" }, `${Math.round(100 * rate)}%`), make("code", { className: "main" }, id), span("muted", place.join(" · "))];
  return fold(`flaky:${id}`, summary, () => commandView("As a known issue", rule));
}

function trendsView({ runs, flakiest }) {
  return [
    make("div", { className: "charts" }, MEASURES.map((measure) => trendView(runs, measure))),
    fold("runs", `Each run (${number(runs.length)})`, () => runsTable(runs)),
    flakiest.length ? make("h3", {}, "The flakiest tests, before this run") : "",
    ...flakiest.map(flakyView),
  ];
}
