// The filters and whatever is open live in the address, so a link, a reload and Back all work.
// All go by name, so a link also holds for the page of a rerun.

// Typing makes one entry in the browser's history, not one for each letter. Folding and paging make none.
function remember({ typed = false, inPlace = false } = {}) {
  const query = new URLSearchParams([
    ...Object.entries(filters).map(([id, filter]) => [id, filter.value]).filter(([, value]) => value),
    ...["open", "closed"].flatMap((state) => [...view[state]].map((name) => [state, name])),
    ...[...view.shown].map(([name, length]) => ["shown", `${length}:${name}`]),
  ]);
  if (`${query}` === location.hash.slice(1)) return;
  history[inPlace || (typed && history.state?.typed) ? "replaceState" : "pushState"]({ typed }, "", `#${query}`);
}

function followAddress() {
  const query = new URLSearchParams(location.hash.slice(1));
  const lengths = query.getAll("shown").map((text) => text.match(/^(\d+):(.*)/s)).filter(Boolean);
  view.open = new Set(query.getAll("open"));
  view.closed = new Set(query.getAll("closed"));
  view.shown = new Map(lengths.map(([, length, name]) => [name, Number(length)]));
  setFilters(Object.fromEntries(query));
  drawSections();
  if (history.state) return; // After a reload or Back, the browser scrolls to where the reader was.
  history.replaceState({}, "");
  const latest = [...view.open].at(-1);
  const target = [...document.querySelectorAll("details")].find((one) => one.dataset.name === latest);
  if (target) {
    target.scrollIntoView();
    target.firstChild.focus({ preventScroll: true });
  } else if (Object.keys(filters).some((id) => query.has(id))) moveToTests();
}

for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const section = Object.assign(byId(link.hash.slice(1)), { tabIndex: -1 });
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  };
}
addEventListener("popstate", followAddress);
followAddress();
