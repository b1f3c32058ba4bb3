// The list of tests, with its search and filters, and the slowest tests.

const ROWS = 50;
const SLOWEST = 20;
const WORST_FIRST = ["crashed", "timeout", "error", "failed", "not-run", "flaky", "xpassed", "passed", "xfailed", "skipped"];
const filters = Object.fromEntries(["search", "outcome", "change", "mode", "stage", "cause"].map((id) => [id, byId(id)]));
const modes = [...new Set(results.groups.map(([mode]) => mode))];
const stages = [...new Set(results.groups.map(([, stage]) => stage))];
const testId = (test) => results.ids[tests.id[test]];
const causeOf = (test) => results.testNotes[test]?.cause ?? -1;
const testName = (test, list = "test") =>
  [list, ...results.groups[tests.group[test]], testId(test), results.occurrences[test]].filter(Boolean).join(":");
const openTests = () => [...view.open].filter((name) => name.startsWith("test:"));

function attemptView(attempt, index) {
  const notes = results.attemptNotes[attempt] ?? {};
  const outcome = outcomes[attempts.outcome[attempt]];
  const { gpus } = results.lanes[attempts.lane[attempt]];
  const facts = [notes.signal, notes.phase && `in ${notes.phase}`, duration(attempts.ms[attempt]), gpus.length && `GPU ${gpus}`];
  return [
    make("h3", {}, `Attempt ${index + 1}: `, span(outcome, inWords(outcome)), ` · ${facts.filter(Boolean).join(" · ")}`),
    paragraph("", results.messages[attempts.message[attempt]]),
    ...logView(notes.log),
    paragraph("muted", notes.files && `It left files in ${notes.files}`),
  ];
}

function testRow(test, list) {
  const outcome = outcomes[tests.outcome[test]];
  const notes = results.testNotes[test] ?? {};
  const [before, name, after] = notes.command ?? [];
  const summary = [
    span(`outcome ${outcome}`, inWords(outcome)),
    make("code", { className: "main" }, testId(test), notes.new && span("tag red", "new"), notes.tolerated && span("tag muted", "tolerated")),
    span("muted", results.groups[tests.group[test]].join(" · ")),
    span("time", duration(testMs[test])),
  ];
  return fold(testName(test, list), summary, () => [
    paragraph("", causeOf(test) >= 0 && `Cause: ${overview.causes[notes.cause].name}`),
    paragraph("", prose(notes.finding)),
    ...Array.from({ length: tests.attempts[test] }, (_, index) => attemptView(firstAttempt[test] + index, index)).flat(),
    ...commandView("Reproduce", name && results.commandPieces[before] + name + results.commandPieces[after]),
    ...commandView("Find the earlier test that makes it fail", notes.explain),
  ]);
}

// Each distinct id, message and cause is searched once, however many results share it.
function wordSearch(word) {
  const holds = (text) => text.toLowerCase().includes(word);
  const [inId, inMessage] = [results.ids.map(holds), results.messages.map(holds)];
  const inCause = overview.causes.map((cause) => holds(cause.name));
  return (test) => {
    if (inId[tests.id[test]] || inCause[causeOf(test)]) return true;
    for (let attempt = firstAttempt[test]; attempt < firstAttempt[test + 1]; attempt++) {
      if (inMessage[attempts.message[attempt]]) return true;
    }
    return false;
  };
}

function changeOf(test) {
  if (results.testNotes[test]?.new) return "new";
  return causeOf(test) >= 0 && outcomes[tests.outcome[test]] !== "not-run" ? "old" : "";
}

function matchingTests() {
  const [outcome, change, mode, stage, cause] = ["outcome", "change", "mode", "stage", "cause"].map((id) => filters[id].value);
  const groupFits = results.groups.map((group) => (!mode || group[0] === mode) && (!stage || group[1] === stage));
  const outcomeFits = outcomes.map((name, index) => !outcome || name === outcome || (outcome === "red" && isRed[index]));
  const searches = filters.search.value.toLowerCase().split(/\s+/).filter(Boolean).map(wordSearch);
  const found = outcomes.map(() => []);
  for (let test = 0; test < testCount; test++) {
    if (!groupFits[tests.group[test]] || !outcomeFits[tests.outcome[test]]) continue;
    if (change && changeOf(test) !== change) continue;
    if (cause && overview.causes[causeOf(test)]?.name !== cause) continue;
    if (searches.every((search) => search(test))) found[tests.outcome[test]].push(test);
  }
  return [].concat(...WORST_FIRST.map((name) => found[outcomes.indexOf(name)]));
}

function listTests() {
  const found = matchingTests();
  const isOpen = openTests().length ? (test) => view.open.has(testName(test)) : undefined;
  byId("shown").textContent = `${number(found.length)} of ${counted(testCount, "test")}`;
  paged("tests", found, (test) => testRow(test), ROWS, isOpen, byId("rows"));
}

// After a change of the filters, the list starts afresh.
function listTestsAnew(open = null) {
  for (const name of openTests()) view.open.delete(name);
  if (open !== null) view.open.add(testName(open));
  view.shown.delete("tests");
  listTests();
}

// A link from another run may name a mode, stage or cause that this one lacks.
function setFilters(wanted) {
  for (const [id, filter] of Object.entries(filters)) {
    const value = wanted[id] ?? "";
    filter.value = value;
    if (filter.selectedIndex < 0) filter.append(new Option(`Not in this run: ${value}`, value, false, true));
    if (value) filter.hidden = false;
  }
}

function moveToTests() {
  const row = byId("rows").querySelector("details[open]") ?? byId("rows").querySelector("details");
  byId("tests").scrollIntoView();
  row?.querySelector("summary").focus({ preventScroll: !row.open });
}

// Sets the filters as given, clears the others, and moves to the list.
function showTests(wanted, open = null) {
  setFilters(wanted);
  listTestsAnew(open);
  remember();
  moveToTests();
}

const showTest = (test) => showTests({ search: testId(test).replace(/\s+/g, " ") }, test);

function offer(filter, all, options) {
  filter.append(new Option(all, ""));
  for (const [text, value] of options) filter.append(new Option(text, value));
  filter.hidden = options.length < (filter === filters.cause ? 1 : 2);
}

function slowestTests() {
  const slowest = [];
  for (let test = 0; test < testCount; test++) {
    if (testMs[test] <= (slowest.length < SLOWEST ? 0 : testMs[slowest.at(-1)])) continue;
    slowest.push(test);
    slowest.sort((a, b) => testMs[b] - testMs[a]).splice(SLOWEST);
  }
  return slowest;
}

function onKey(event) {
  const typing = event.target.matches("input, select");
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && !typing) {
    event.preventDefault();
    filters.search.focus();
  } else if (["ArrowDown", "ArrowUp"].includes(event.key) && event.target.matches("summary, #search")) {
    const sibling = event.key === "ArrowDown" ? "nextElementSibling" : "previousElementSibling";
    const next = typing ? byId("rows").firstElementChild : event.target.parentElement[sibling];
    if (!next?.matches("details, button")) return;
    event.preventDefault();
    (next.querySelector("summary") ?? next).focus();
  }
}

function drawFilters() {
  const present = new Set(tests.outcome);
  const named = WORST_FIRST.filter((name) => present.has(outcomes.indexOf(name))).map((name) => [inWords(name), name]);
  offer(filters.outcome, "All outcomes", [["All failures and tests not run", "red"], ...named]);
  offer(filters.mode, "All modes", modes.map((mode) => [mode, mode]));
  offer(filters.stage, "All stages", stages.map((stage) => [stage, stage]));
  offer(filters.cause, "All causes", overview.causes.map(({ name }) => [name, name]));
  offer(filters.change, "New or not", overview.changes ? [["New failures", "new"], ["Failed before too", "old"]] : []);
  for (const filter of Object.values(filters)) {
    filter.addEventListener("input", () => {
      listTestsAnew();
      remember({ typed: filter === filters.search });
    });
  }
  byId("tests").hidden = !testCount;
  document.addEventListener("keydown", onKey);
}
