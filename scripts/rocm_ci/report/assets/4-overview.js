// The verdict, the mode by stage table, the problems, the causes and the notes.

const CAUSES_UNFOLDED = 8;

function drawVerdict() {
  const fact = ([text, href]) => (href ? make("a", { href, rel: "noreferrer" }, text) : span("", text));
  byId("subject").append(...overview.subject.map(fact));
  const [word, ...rest] = overview.headline.split(": ");
  byId("verdict").append(make("b", { className: overview.verdict }, `${word}:`), " ", prose(rest.join(": ")));
  byId("totals").append(overview.totals);
  byId("warnings").append(...overview.warnings.map((warning) => paragraph("warning", prose(warning))));
}

function drawChanges({ sentence, new: fresh, fixed, gone }) {
  const showListing = (word) => () => {
    const summary = [...byId("notes").querySelectorAll("summary")].find((one) => one.textContent.startsWith(word));
    if (!summary.parentElement.open) summary.click();
    summary.scrollIntoView();
    summary.focus();
  };
  const button = (size, word, colour, onclick) =>
    make("button", { className: size ? colour : "muted", disabled: !size, onclick }, `${number(size)} ${word}`);
  byId("changes").append(
    sentence,
    button(fresh, fresh === 1 ? "new failure" : "new failures", "red", () => showTests({ change: "new" })),
    button(fixed, "fixed", "green", showListing("Fixed")),
    gone ? button(gone, gone === 1 ? "test gone" : "tests gone", "flaky", showListing("Gone")) : "",
  );
}

function drawMatrix() {
  const counts = results.groups.map(() => outcomes.map(() => 0));
  for (let test = 0; test < testCount; test++) counts[tests.group[test]][tests.outcome[test]]++;
  const cell = (mode, stage) => {
    const group = results.groups.findIndex((names) => names[0] === mode && names[1] === stage);
    const buttons = WORST_FIRST.map((outcome) => {
      const count = counts[group]?.[outcomes.indexOf(outcome)];
      const onclick = () => showTests({ mode, stage, outcome });
      return count && make("button", { className: outcome, onclick }, outcome === "error" ? counted(count, "error") : `${number(count)} ${inWords(outcome)}`);
    });
    const remark = results.unlisted.includes(group) ? "did not run" : group >= 0 && !buttons.some(Boolean) && "no tests";
    return make("td", {}, buttons, remark && span("muted", remark));
  };
  byId("matrix").append(
    make("tr", {}, ["mode", ...stages].map((name) => make("th", { scope: "col" }, name))),
    ...modes.map((mode) => make("tr", {}, make("th", { scope: "row" }, mode), stages.map((stage) => cell(mode, stage)))),
  );
}

function problemView(problem, rank) {
  const text = span(`main ${problem.blocks ? "red" : ""}`, prose(problem.text));
  if (!problem.log) return make("p", {}, text);
  const content = () => [pre(problem.lines.join("\n")), fold(`log:${problem.log}`, "The whole log", () => logView(problem.log))];
  return fold(`problem:${problem.log}`, text, content, rank < 3);
}

const isOpenCause = (cause) => view.open.has(`cause:${cause.name}`);

function causeView(cause) {
  const tags = cause.tags.map((tag) => span(`tag ${/\bnew$/.test(tag) ? "red" : "muted"}`, tag));
  const summary = [
    make("b", { className: `count ${cause.blocks ? "red" : "muted"}` }, number(cause.count)),
    make("b", { className: "main" }, cause.name, tags),
    span("muted", cause.facts),
    cause.line && cause.line !== cause.name && make("code", { className: "evidence muted" }, cause.line),
  ];
  const issue = cause.link ? make("a", { href: cause.link, rel: "noreferrer" }, cause.issue) : cause.issue;
  const { sentence, compare, bisect } = cause.arrival ?? {};
  const recipes = [
    ...commandView("Reproduce its first test", cause.reproduce),
    ...commandView("Find the first bad commit", bisect),
    ...titled(prose("As a known issue. To let it pass, add `tolerate: true`"), cause.rule),
  ];
  return fold(`cause:${cause.name}`, summary, () => [
    paragraph("", issue),
    sentence && make("p", {}, sentence, " ", compare && make("a", { href: compare, rel: "noreferrer" }, "Compare them")),
    paragraph("", prose(cause.advice)),
    pre(cause.lines.join("\n")),
    ...recipes,
    make("button", { onclick: () => showTests({ cause: cause.name }) }, `Show its ${cause.count === 1 ? "test" : "tests"}`),
  ], overview.causes.length === 1);
}

// The causes of one kind. Where there are many causes it is one line, so that all kinds fit the first screen.
function kindView([kind, causes]) {
  if (causes.length === 1) return causeView(causes[0]);
  const sum = (name) => causes.reduce((total, cause) => total + (cause[name] ?? 0), 0);
  const summary = [
    make("b", { className: `count ${sum("blocks") ? "red" : "muted"}` }, number(sum("count"))),
    make("b", { className: "main" }, `${kind}: ${number(causes.length)} causes`, sum("new") && span("tag red", `${number(sum("new"))} new`)),
    span("evidence muted", causes.slice(0, 10).map((cause) => cause.name).join(" · ")),
  ];
  const list = () => paged(`kind:${kind}`, causes, causeView, 20, isOpenCause);
  return fold(`kind:${kind}`, summary, list, overview.causes.length <= CAUSES_UNFOLDED || causes.some(isOpenCause));
}

function causesByKind() {
  const kinds = new Map(overview.causes.map(({ kind }) => [kind, []]));
  for (const cause of overview.causes) kinds.get(cause.kind).push(cause);
  return [...kinds];
}

function listingView([title, size, entries]) {
  const item = ([subject, remark]) => make("li", {}, make("code", {}, subject), " ", span("muted", prose(remark)));
  const more = size > entries.length && `and ${number(size - entries.length)} more, in results.json`;
  return fold(`list:${title}`, `${title} (${number(size)})`, () => [make("ul", {}, entries.map(item)), paragraph("muted", more)]);
}

// Draws all that can be folded or paged, as `view` has it.
function drawSections() {
  const { problems, causes, trends, notes, listings } = overview;
  const sections = {
    problems: [problems.length && paged("problems", problems, problemView, 20)],
    causes: [causes.length && paged("causes", causesByKind(), kindView, 20, ([, some]) => some.some(isOpenCause))],
    timeline: timelineView(),
    trends: trends ? trendsView(trends) : [],
    slowest: slowestTests().map((test) => testRow(test, "slow")),
    notes: [...notes.map((note) => paragraph("", prose(note))), ...listings.map(listingView)],
  };
  for (const [id, parts] of Object.entries(sections)) {
    byId(id).lastElementChild.replaceChildren(...parts.filter(Boolean));
    byId(id).hidden = !parts.some(Boolean);
  }
  listTests();
  for (const link of document.querySelectorAll("nav a")) link.hidden = byId(link.hash.slice(1)).hidden;
}

drawVerdict();
if (overview.changes) drawChanges(overview.changes);
drawMatrix();
drawFilters();
