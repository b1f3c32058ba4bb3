// The verdict, the mode by stage table, the problems, the causes and the notes.

function drawVerdict() {
  const [word, ...rest] = overview.headline.split(". ");
  byId("verdict").append(make("b", { className: overview.verdict }, word), " ", rest.join(". "));
  byId("caveats").append(...overview.caveats.map((caveat) => paragraph("caveat", caveat)));
}

function drawMatrix() {
  const counts = results.groups.map(() => outcomes.map(() => 0));
  for (let test = 0; test < testCount; test++) counts[tests.group[test]][tests.outcome[test]]++;
  const cell = (mode, stage) => {
    const group = results.groups.findIndex((names) => names[0] === modes[mode] && names[1] === stages[stage]);
    const buttons = WORST_FIRST.map((outcome) => {
      const count = counts[group]?.[outcomes.indexOf(outcome)];
      const onclick = () => showTests({ mode, stage, outcome });
      return count && make("button", { className: outcome, onclick }, `${number(count)} ${outcome}`);
    });
    return make("td", {}, buttons.some(Boolean) ? buttons : group >= 0 && span("muted", "no tests"));
  };
  byId("matrix").append(
    make("tr", {}, ["mode", ...stages].map((name) => make("th", { scope: "col" }, name))),
    ...modes.map((name, mode) => make("tr", {}, make("th", { scope: "row" }, name), stages.map((_, stage) => cell(mode, stage)))),
  );
}

function problemView(problem, rank) {
  const text = span(`main ${problem.blocks ? "red" : ""}`, problem.text);
  if (!problem.log) return make("p", {}, text);
  return fold(text, () => [pre(problem.lines.join("\n")), fold("Its log", () => logView(problem.log))], rank < 3);
}

function causeView(cause, rank) {
  const tags = cause.tags.map((tag) => span(`tag ${/^[\d, ]*new$/.test(tag) ? "red" : "muted"}`, tag));
  const summary = [
    make("b", { className: `count ${cause.blocks ? "red" : "muted"}` }, number(cause.count)),
    make("b", { className: "main" }, cause.name, tags),
    span("muted", cause.facts),
    cause.line && cause.line !== cause.name && make("code", { className: "evidence muted" }, cause.line),
  ];
  const issue = cause.link ? make("a", { href: cause.link, rel: "noreferrer" }, cause.issue) : cause.issue;
  const recipes = [...titled("Reproduce its first test", cause.reproduce), ...titled("As a known issue", cause.rule)];
  return fold(summary, () => [
    paragraph("", issue),
    paragraph("", cause.advice),
    pre(cause.lines.join("\n")),
    ...recipes,
    make("button", { onclick: () => showTests({ cause: rank }) }, `Show its ${cause.count === 1 ? "test" : "tests"}`),
  ], overview.causes.length === 1);
}

function listingView([title, size, entries]) {
  const item = ([subject, remark]) => make("li", {}, make("code", {}, subject), " ", span("muted", remark));
  const more = size > entries.length && `and ${number(size - entries.length)} more, in results.json`;
  return fold(`${title} (${number(size)})`, () => [make("ul", {}, entries.map(item)), paragraph("muted", more)]);
}

drawVerdict();
drawMatrix();
paged(byId("problems"), overview.problems, problemView, 20);
paged(byId("causes"), overview.causes, causeView, 20);
drawTimeline();
drawTests();
byId("notes").append(...overview.notices.map((notice) => paragraph("", notice)), ...overview.listings.map(listingView));
for (const section of document.querySelectorAll("section")) {
  section.hidden ||= section.children.length === 1;
  if (section.hidden) document.querySelector(`nav a[href="#${section.id}"]`)?.remove();
}
