// The filters and the open test live in the address, so a link, a reload and Back all work.

// Typing makes one entry in the history, not one for each letter.
function remember(typed = false) {
  const state = Object.entries(filters).map(([id, filter]) => [id, filter.value]);
  const query = new URLSearchParams([...state, ["test", openTest ?? ""]].filter(([, value]) => value !== ""));
  if (`${query}` === location.hash.slice(1)) return;
  history[typed && history.state?.typed ? "replaceState" : "pushState"]({ typed }, "", `#${query}`);
}

function followAddress() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const test = /^\d+$/.test(wanted.test) && wanted.test < testCount ? Number(wanted.test) : null;
  setFilters(wanted);
  const first = listTests(test);
  if (test !== null || Object.keys(filters).some((id) => id in wanted)) moveTo(first);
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
