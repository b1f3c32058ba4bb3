// The list of tests, with its search and filters, and the slowest tests.

const ROWS = 50;
const SLOWEST = 20;
const WORST_FIRST = ["crashed", "timeout", "error", "failed", "not-run", "flaky", "xpassed", "passed", "xfailed", "skipped"];
const filters = Object.fromEntries(["search", "outcome", "change", "mode", "stage", "cause"].map((id) => [id, byId(id)]));
const modes = [...new Set(results.groups.map(([mode]) => mode))];
const stages = [...new Set(results.groups.map(([, stage]) => stage))];
const testId = (test) => results.ids[tests.id[test]];
const causeOf = (test) => results.testNotes[test]?.cause ?? -1;
let openTest = null; // The one that the address names.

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

function testRow(test, open = false) {
  const outcome = outcomes[tests.outcome[test]];
  const notes = results.testNotes[test] ?? {};
  const [before, name, after] = notes.command ?? [];
  const summary = [
    span(`outcome ${outcome}`, inWords(outcome)),
    make("code", { className: "main" }, testId(test), notes.new && span("tag red", "new"), notes.tolerated && span("tag muted", "tolerated")),
    span("muted", results.groups[tests.group[test]].join(" · ")),
    span("time", duration(testMs[test])),
  ];
  const row = fold(summary, () => [
    paragraph("", causeOf(test) >= 0 && `Cause: ${overview.causes[notes.cause].name}`),
    paragraph("", prose(notes.finding)),
    ...Array.from({ length: tests.attempts[test] }, (_, index) => attemptView(firstAttempt[test] + index, index)).flat(),
    ...commandView("Reproduce", name && results.commandPieces[before] + name + results.commandPieces[after]),
    ...commandView("Find the earlier test that makes it fail", notes.explain),
  ], open);
  row.dataset.test = test;
  return row;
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
  const groupFits = results.groups.map((group) => (!mode || group[0] === modes[mode]) && (!stage || group[1] === stages[stage]));
  const outcomeFits = outcomes.map((name, index) => !outcome || name === outcome || (outcome === "red" && isRed[index]));
  const searches = filters.search.value.toLowerCase().split(/\s+/).filter(Boolean).map(wordSearch);
  const found = outcomes.map(() => []);
  for (let test = 0; test < testCount; test++) {
    if (!groupFits[tests.group[test]] || !outcomeFits[tests.outcome[test]]) continue;
    if (change && changeOf(test) !== change) continue;
    if (cause && causeOf(test) !== Number(cause)) continue;
    if (searches.every((search) => search(test))) found[tests.outcome[test]].push(test);
  }
  return [].concat(...WORST_FIRST.map((name) => found[outcomes.indexOf(name)]));
}

// Returns the row of the test to open, or else the first row.
function listTests(open = null) {
  const found = matchingTests();
  const rank = found.indexOf(open);
  if (rank >= ROWS) found.unshift(...found.splice(rank, 1));
  openTest = rank < 0 ? null : open;
  byId("shown").textContent = `${number(found.length)} of ${counted(testCount, "test")}`;
  byId("rows").replaceChildren();
  const rows = paged(byId("rows"), found, (test) => testRow(test, test === openTest), ROWS);
  return rows.find((row) => row.open) ?? rows[0];
}

function setFilters(wanted) {
  for (const [id, filter] of Object.entries(filters)) {
    filter.value = wanted[id] ?? "";
    if (filter.selectedIndex < 0) filter.value = "";
  }
}

function moveTo(row) {
  byId("tests").scrollIntoView();
  row?.querySelector("summary").focus({ preventScroll: !row.open });
}

// Sets the filters as given, clears the others, and moves to the list.
function showTests(wanted, open = null) {
  setFilters(wanted);
  const row = listTests(open);
  remember();
  moveTo(row);
}

const showTest = (test) => showTests({ search: testId(test).replace(/\s+/g, " ") }, test);

function onRowClick({ target }) {
  const row = target.closest("summary")?.parentElement;
  if (!row) return;
  const test = Number(row.dataset.test);
  if (!row.open) openTest = test;
  else if (openTest === test) openTest = null;
  remember();
}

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

function drawTests() {
  const present = new Set(tests.outcome);
  const named = WORST_FIRST.filter((name) => present.has(outcomes.indexOf(name))).map((name) => [inWords(name), name]);
  offer(filters.outcome, "All outcomes", [["All failures and tests not run", "red"], ...named]);
  offer(filters.mode, "All modes", modes.map((mode, index) => [mode, index]));
  offer(filters.stage, "All stages", stages.map((stage, index) => [stage, index]));
  offer(filters.cause, "All causes", overview.causes.map((cause, index) => [cause.name, index]));
  offer(filters.change, "New or not", overview.changes ? [["New failures", "new"], ["Failed before too", "old"]] : []);
  for (const filter of Object.values(filters)) {
    filter.addEventListener("input", () => {
      listTests();
      remember(filter === filters.search);
    });
  }
  byId("tests").hidden = !testCount;
  byId("rows").addEventListener("click", onRowClick);
  document.addEventListener("keydown", onKey);
  byId("slowest").append(...slowestTests().map((test) => testRow(test)));
}
