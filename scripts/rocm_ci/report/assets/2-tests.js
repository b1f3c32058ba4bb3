// The list of tests, with its search and filters, and the slowest tests.

const SLOWEST = 20;
const WORST_FIRST = ["crashed", "timeout", "error", "failed", "not-run", "flaky", "xpassed", "passed", "xfailed", "skipped"];
const filters = Object.fromEntries(["search", "outcome", "mode", "stage", "cause"].map((id) => [id, byId(id)]));
const modes = [...new Set(results.groups.map(([mode]) => mode))];
const stages = [...new Set(results.groups.map(([, stage]) => stage))];
const testId = (test) => results.ids[tests.id[test]];
const causeOf = (test) => results.testNotes[test]?.cause ?? -1;

function attemptView(attempt, index) {
  const notes = results.attemptNotes[attempt] ?? {};
  const outcome = outcomes[attempts.outcome[attempt]];
  const { gpus } = results.lanes[attempts.lane[attempt]];
  const facts = [notes.signal, notes.phase && `in ${notes.phase}`, duration(attempts.ms[attempt]), gpus.length && `GPU ${gpus}`];
  return [
    make("h3", {}, `Attempt ${index + 1}: `, span(outcome, outcome), ` · ${facts.filter(Boolean).join(" · ")}`),
    paragraph("", results.messages[attempts.message[attempt]]),
    ...logView(notes.log),
    paragraph("muted", notes.files && `The files that it left: ${notes.files}`),
  ];
}

function testRow(test) {
  const outcome = outcomes[tests.outcome[test]];
  const notes = results.testNotes[test] ?? {};
  const summary = [
    span(`outcome ${outcome}`, outcome),
    make("code", { className: "main" }, testId(test), notes.tolerated && span("tag muted", "tolerated")),
    span("muted", results.groups[tests.group[test]].join(" · ")),
    span("time", duration(testMs[test])),
  ];
  const row = fold(summary, () => [
    paragraph("", causeOf(test) >= 0 && `Cause: ${overview.causes[notes.cause].name}`),
    paragraph("", notes.finding),
    ...Array.from({ length: tests.attempts[test] }, (_, index) => attemptView(firstAttempt[test] + index, index)).flat(),
  ]);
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

function matchingTests() {
  const [outcome, mode, stage, cause] = ["outcome", "mode", "stage", "cause"].map((id) => filters[id].value);
  const groupFits = results.groups.map((group) => (!mode || group[0] === modes[mode]) && (!stage || group[1] === stages[stage]));
  const outcomeFits = outcomes.map((name, index) => !outcome || name === outcome || (outcome === "red" && isRed[index]));
  const searches = filters.search.value.toLowerCase().split(/\s+/).filter(Boolean).map(wordSearch);
  const found = outcomes.map(() => []);
  for (let test = 0; test < testCount; test++) {
    if (!groupFits[tests.group[test]] || !outcomeFits[tests.outcome[test]]) continue;
    if (cause && causeOf(test) !== Number(cause)) continue;
    if (searches.every((search) => search(test))) found[tests.outcome[test]].push(test);
  }
  return [].concat(...WORST_FIRST.map((name) => found[outcomes.indexOf(name)]));
}

function listTests(found = matchingTests()) {
  byId("shown").textContent = `${number(found.length)} of ${number(testCount)} tests`;
  byId("rows").replaceChildren();
  return paged(byId("rows"), found, testRow, 50);
}

// Sets the filters as given, clears the others, and moves to the list.
function showTests(wanted, found) {
  for (const [id, filter] of Object.entries(filters)) filter.value = wanted[id] ?? "";
  const [first] = listTests(found);
  byId("tests").scrollIntoView();
  first?.querySelector("summary").focus({ preventScroll: true });
  return first;
}

function showTest(test) {
  showTests({ search: testId(test) }, [test]).open = true;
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
  const named = WORST_FIRST.filter((name) => present.has(outcomes.indexOf(name))).map((name) => [name, name]);
  offer(filters.outcome, "All outcomes", [["Red", "red"], ...named]);
  offer(filters.mode, "All modes", modes.map((mode, index) => [mode, index]));
  offer(filters.stage, "All stages", stages.map((stage, index) => [stage, index]));
  offer(filters.cause, "All causes", overview.causes.map((cause, index) => [cause.name, index]));
  for (const filter of Object.values(filters)) filter.addEventListener("input", () => listTests());
  document.addEventListener("keydown", onKey);
  listTests();
  byId("slowest").append(...slowestTests().map(testRow));
}
