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
    summary.parentElement.open = true;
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
    const group = results.groups.findIndex((names) => names[0] === modes[mode] && names[1] === stages[stage]);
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
    ...modes.map((name, mode) => make("tr", {}, make("th", { scope: "row" }, name), stages.map((_, stage) => cell(mode, stage)))),
  );
}

function problemView(problem, rank) {
  const text = span(`main ${problem.blocks ? "red" : ""}`, prose(problem.text));
  if (!problem.log) return make("p", {}, text);
  return fold(text, () => [pre(problem.lines.join("\n")), fold("Its log", () => logView(problem.log))], rank < 3);
}

function causeView(cause, rank) {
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
  return fold(summary, () => [
    paragraph("", issue),
    sentence && make("p", {}, sentence, " ", compare && make("a", { href: compare, rel: "noreferrer" }, "Compare them")),
    paragraph("", prose(cause.advice)),
    pre(cause.lines.join("\n")),
    ...recipes,
    make("button", { onclick: () => showTests({ cause: rank }) }, `Show its ${cause.count === 1 ? "test" : "tests"}`),
  ], overview.causes.length === 1);
}

// The causes of one kind. Where there are many causes it is one line, so that all kinds fit the first screen.
function kindView([kind, ranks]) {
  const view = (rank) => causeView(overview.causes[rank], rank);
  if (ranks.length === 1) return view(ranks[0]);
  const causes = ranks.map((rank) => overview.causes[rank]);
  const sum = (name) => causes.reduce((total, cause) => total + (cause[name] ?? 0), 0);
  const summary = [
    make("b", { className: `count ${sum("blocks") ? "red" : "muted"}` }, number(sum("count"))),
    make("b", { className: "main" }, `${kind}: ${number(causes.length)} causes`, sum("new") && span("tag red", `${number(sum("new"))} new`)),
    span("evidence muted", causes.slice(0, 10).map((cause) => cause.name).join(" · ")),
  ];
  const list = () => {
    const element = make("div", {});
    paged(element, ranks, view, 20);
    return element;
  };
  return fold(summary, list, overview.causes.length <= CAUSES_UNFOLDED);
}

function causesByKind() {
  const kinds = new Map(overview.causes.map(({ kind }) => [kind, []]));
  overview.causes.forEach(({ kind }, rank) => kinds.get(kind).push(rank));
  return [...kinds];
}

function listingView([title, size, entries]) {
  const item = ([subject, remark]) => make("li", {}, make("code", {}, subject), " ", span("muted", prose(remark)));
  const more = size > entries.length && `and ${number(size - entries.length)} more, in results.json`;
  return fold(`${title} (${number(size)})`, () => [make("ul", {}, entries.map(item)), paragraph("muted", more)]);
}

drawVerdict();
if (overview.changes) drawChanges(overview.changes);
drawMatrix();
paged(byId("problems"), overview.problems, problemView, 20);
paged(byId("causes"), causesByKind(), kindView, 20);
drawTimeline();
if (overview.trends) drawTrends(overview.trends);
drawTests();
byId("notes").append(...overview.notes.map((note) => paragraph("", prose(note))), ...overview.listings.map(listingView));
for (const section of document.querySelectorAll("section")) {
  section.hidden ||= section.children.length === 1;
  if (section.hidden) document.querySelector(`nav a[href="#${section.id}"]`)?.remove();
}
