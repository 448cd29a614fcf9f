// The list of scans, the open one, the tables and the reviewer's decisions.

const MOST_ROWS = 300;
const COLUMNS = [
  ["volume_ml", "ml", 0], ["mean_hu", "Mean HU", 0], ["sd_hu", "SD", 0], ["laa950_percent", "LAA-950 %", 1],
  ["quality", "Quality", 2], ["dice", "Dice", 3], ["hd95_mm", "HD95 mm", 1],
];
const scans = index.scans.map((scan, number) => ({ ...scan, number }));
const decisions = new Map(stored(() => JSON.parse(localStorage.getItem(index.stamp))));
const state = { scan: null, viewer: null, organ: null, listed: [], sort: { key: index.truth ? "dice" : "quality", sign: 1 } };

/** Some browsers give a local file no storage. Decisions then last until the page is closed. */
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

/** Makes an element. Strings among its children stay text. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const method = () => byId("method").selectedIndex;
const resultOf = scan => scan.results[method()] ?? { reasons: [], notes: [], organs: {}, pieces: [] };
const verdictOf = scan => (scan.failure ? "failed" : resultOf(scan).reasons.length ? "check" : resultOf(scan).has_verdict ? "ok" : "");
const tag = word => word && element("span", { className: `tag ${word}` }, word);
const swatch = colour => element("i", { style: `background: rgb(${colour})` });
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const against = () => (byId("against").value ? Number(byId("against").value) : null);

function showTotals() {
  const count = verdict => scans.filter(scan => verdictOf(scan) === verdict).length, kinds = new Map();
  byId("totals").textContent = `${counted(scans.length, "scan")}: ${count("check")} to check, ${count("failed")} failed, ${count("ok")} ok.`;
  for (const scan of scans) for (const kind of new Set(resultOf(scan).reasons.map(own => own.kind))) kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
  const search = kind => {
    byId("search").value = kind;
    refilter();
  };
  const items = [...kinds].sort((a, b) => b[1] - a[1]).slice(0, 6);
  byId("kinds").replaceChildren(...items.map(([kind, n]) => element("li", {}, element("a", { onclick: () => search(kind) }, `${counted(n, "scan")}: ${kind}`))));
}

function showList() {
  const words = byId("search").value.trim().toLowerCase();
  const text = scan => [scan.name, scan.failure, resultOf(scan).reasons.map(own => [own.text, own.kind]), resultOf(scan).notes].join().toLowerCase();
  const rank = scan => [!scan.failure, -resultOf(scan).reasons.length, resultOf(scan).dice ?? 1, -resultOf(scan).notes.length];
  const ranks = new Map(scans.map(scan => [scan, rank(scan)]));
  state.listed = scans
    .filter(scan => text(scan).includes(words) && (!byId("doubtful").checked || ["check", "failed"].includes(verdictOf(scan))))
    .sort((a, b) => ranks.get(a).map((own, i) => own - ranks.get(b)[i]).find(Boolean) ?? a.number - b.number);
  byId("scans").replaceChildren(...state.listed.map(scan => {
    const { reasons, dice } = resultOf(scan), why = [dice != null && `Dice ${dice.toFixed(3)}`, scan.failure, ...reasons.map(own => own.text)].filter(Boolean);
    const properties = { className: scan === state.scan ? "open" : "", onclick: () => open(scan) };
    return element("li", properties, element("b", {}, scan.name), tag(verdictOf(scan)), tag(decisions.get(scan.name)), element("small", {}, why.join("; ")));
  }));
  byId("count").textContent = `${state.listed.length} of ${scans.length} shown, ${decisions.size} decided`;
}

function refilter() {
  showList();
  if (state.listed.length && !state.listed.includes(state.scan)) open(state.listed[0]);
}

/** Returns the columns in which some row has a figure, and a row's cells in them. */
const columnsOf = rows => COLUMNS.filter(([key]) => rows.some(row => (key === "laa950_percent" ? row[key] : row[key] != null)));
const cellsOf = (row, columns) =>
  columns.map(([key, , digits]) => element("td", {}, row[key]?.toFixed(digits) ?? "–", key === "volume_ml" && row.is_cut && element("small", {}, " cut")));

function showRows() {
  const rows = scans.flatMap(scan => Object.entries(resultOf(scan).organs).map(([organ, row]) => ({ ...row, scan, name: scan.name, organ })));
  const columns = columnsOf(rows), { key, sign } = state.sort;
  rows.sort((a, b) => (a[key] == null) - (b[key] == null) || sign * (a[key] > b[key] ? 1 : a[key] < b[key] ? -1 : 0));
  const sortBy = own => {
    state.sort = { key: own, sign: own === key ? -sign : 1 };
    showRows();
  };
  const heading = ([own, title]) => element("th", { onclick: () => sortBy(own) }, title + (own !== key ? "" : sign > 0 ? " ▲" : " ▼"));
  const visit = row => open(row.scan, row).then(() => byId("scan").scrollIntoView({ block: "nearest" }));
  byId("rows").replaceChildren(
    element("tr", {}, ...[["name", "Case"], ["organ", "Organ"], ...columns].map(heading)),
    ...rows.slice(0, MOST_ROWS).map(row =>
      element("tr", { onclick: () => visit(row) }, element("td", {}, row.name), element("td", {}, swatch(colours.get(row.organ)), row.organ), ...cellsOf(row, columns))),
  );
  byId("more").textContent = rows.length > MOST_ROWS ? `The first ${MOST_ROWS} of ${rows.length} rows.` : "";
}

/** Returns the place of the first reason that has one, or else of the worst organ. */
function firstPlace({ reasons, organs }) {
  const badness = row => row.dice ?? (row.volume_ml < 20 ? 2 : (row.quality ?? 1));
  const rows = Object.entries(organs).map(([organ, row]) => ({ ...row, organ })).filter(row => state.viewer.slices.includes(row.slice));
  return reasons.find(reason => reason.slice != null) ?? rows.sort((a, b) => badness(a) - badness(b))[0] ?? { slice: state.viewer.size[2] / 2 };
}

async function open(scan, place) {
  const isNew = scan !== state.scan;
  if (isNew) Object.assign(state, { scan, viewer: null, opening: scan.failure ? null : Viewer.open(scan.number) });
  const viewer = await state.opening;
  if (state.scan !== scan) return;
  state.viewer = viewer;
  if (viewer) {
    const { organ, slice } = place ?? firstPlace(resultOf(scan));
    state.organ = organ ?? null;
    if (slice != null) viewer.goTo(slice);
    if (organ) byId("window").selectedIndex = resultOf(scan).organs[organ]?.mean_hu < -400 ? 1 : 0;
    if (isNew && !place) goToDifference();
  }
  showList();
  showScan();
  const item = byId("scans").querySelector(".open"), list = byId("scans");
  if (item) list.scrollTop = Math.min(item.offsetTop, Math.max(list.scrollTop, item.offsetTop + item.offsetHeight - list.clientHeight));
}

function goToDifference() {
  const slice = state.viewer?.most_different[[method(), against()].sort((a, b) => a - b).join(" ")];
  if (against() !== null && slice != null) state.viewer.goTo(slice);
}

function showScan() {
  const { scan, viewer } = state, result = resultOf(scan), lead = (place, text) => (place.slice == null ? text : element("a", { onclick: () => open(scan, place) }, text));
  const address = `#${new URLSearchParams({ scan: scan.name, ...(index.methods[1] && { method: index.methods[method()] }) })}`;
  history.replaceState(null, "", (byId("link").href = address));
  byId("scan").hidden = false;
  byId("name").textContent = scan.name;
  byId("verdict").replaceChildren(...[verdictOf(scan), decisions.get(scan.name)].filter(Boolean).map(tag));
  byId("reasons").replaceChildren(...(scan.failure ? [{ text: scan.failure }] : result.reasons).map(own => element("li", {}, lead(own, own.text))));
  byId("notes").replaceChildren(...result.notes.map(note => element("li", {}, note)));
  byId("result").hidden = !viewer;
  if (!viewer) return;
  const rows = Object.entries(result.organs).map(([organ, row]) => ({ ...row, organ })), columns = columnsOf(rows).filter(([key]) => key !== "laa950_percent" && !(index.truth && key === "sd_hu"));
  byId("organs").replaceChildren(
    element("tr", {}, ...[["", "Organ"], ...columns].map(([, title]) => element("th", {}, title))),
    ...rows.map(row =>
      element("tr", { className: row.organ === state.organ ? "open" : "", onclick: () => open(scan, row) }, element("td", {}, swatch(colours.get(row.organ)), row.organ), ...cellsOf(row, columns))),
  );
  byId("cut").hidden = !rows.some(row => row.is_cut);
  byId("pieces").replaceChildren(...result.pieces.filter(piece => viewer.slices.includes(piece.slice)).map(piece =>
    element("li", {}, lead({ slice: piece.slice }, `The prior removed ${piece.ml.toFixed(1)} ml of ${piece.organ}`))));
  const kernel = viewer.kernels[method()];
  byId("kernel").textContent = kernel.text;
  byId("crops").hidden = !kernel.crops.length;
  kernel.crops.forEach((crop, i) => showPicture(byId("crops").querySelectorAll("canvas")[i], crop, windowTable(-200, 300)));
  showSlice();
}

function showSlice() {
  const { viewer, organ } = state;
  if (!viewer) return;
  const result = resultOf(state.scan), window = byId("window").value.split(" ").map(Number), count = viewer.size[2];
  viewer.draw({ method: method(), result, organ, against: against(), window, overlay: byId("overlay").checked, boxes: byId("boxes").checked });
  Object.assign(byId("level"), { max: viewer.slices.length - 1, value: viewer.position });
  const held = viewer.slices.length < count ? ` (${counted(viewer.slices.length, "key slice")}; --all-slices gives all)` : "";
  byId("place").textContent = `Slice ${viewer.slice + 1} of ${count} from the feet${held}`;
  const other = byId("against").selectedOptions[0]?.text, isRemoved = result.pieces.some(piece => piece.slice === viewer.slice);
  byId("legend").replaceChildren(
    ...(against() !== null
      ? [swatch(ONLY_HERE), `only ${index.methods[method()]} `, swatch(ONLY_THERE), `only ${other} `, swatch(UNLIKE), "other organ. "]
      : [index.truth ? `White outline: ${index.truth}. ` : ""]),
    isRemoved ? "Dashed white: removed by the prior. " : "",
    "The patient's right is on the left.",
  );
}

function showMethod() {
  const others = [...index.methods, index.truth].map((name, i) => element("option", { value: i }, name)).filter((_, i) => i !== method());
  const chosen = byId("against").value;
  byId("against").replaceChildren(element("option", { value: "" }, "nothing"), ...others);
  if (others.some(option => option.value === chosen)) byId("against").value = chosen;
  showTotals();
  showList();
  showRows();
  if (state.scan) showScan();
}

function advance(by) {
  const next = state.listed[state.listed.indexOf(state.scan) + by];
  if (next) open(next);
}

/** Deciding the same again takes the decision back. */
function decide(word) {
  if (!state.scan) return;
  const isUndone = decisions.get(state.scan.name) === word;
  isUndone ? decisions.delete(state.scan.name) : decisions.set(state.scan.name, word);
  stored(() => localStorage.setItem(index.stamp, JSON.stringify([...decisions])));
  showList();
  showScan();
  if (!isUndone) advance(1);
}

/** Text that a spreadsheet would run as a formula gets a quote in front. */
function decisionsAsCsv() {
  const cell = text => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const rows = scans.map(scan => [scan.name, verdictOf(scan), decisions.get(scan.name) ?? "", scan.failure ?? resultOf(scan).reasons.map(own => own.text).join("; ")]);
  return [["case", "verdict", "decision", "reasons"], ...rows].map(row => `${row.map(cell).join()}\r\n`).join("");
}

function followLink() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  if (index.methods.includes(wanted.get("method"))) byId("method").selectedIndex = index.methods.indexOf(wanted.get("method"));
  const named = scans.find(scan => scan.name === wanted.get("scan"));
  state.scan = null;
  showMethod();
  const first = named ?? state.listed.find(scan => !scan.failure) ?? state.listed[0];
  if (first) open(first);
}

/** Returns a handler that changes the view, and then draws it. */
const viewing = change => event => {
  if (!state.viewer) return;
  change(state.viewer, event);
  showSlice();
};
const KEYS = {
  a: () => decide("accepted"),
  r: () => decide("rejected"),
  j: () => advance(1),
  k: () => advance(-1),
  o: () => byId("overlay").click(),
  w: viewing(() => (byId("window").selectedIndex = (byId("window").selectedIndex + 1) % byId("window").length)),
  arrowup: viewing(viewer => viewer.step(1)),
  arrowdown: viewing(viewer => viewer.step(-1)),
  "+": viewing(viewer => viewer.move(1.5)),
  "-": viewing(viewer => viewer.move(1 / 1.5)),
};

addEventListener("keydown", event => {
  const act = KEYS[event.key.toLowerCase()];
  if (!act || event.ctrlKey || event.metaKey || event.altKey || event.target === byId("search")) return;
  event.preventDefault();
  act();
});
addEventListener("hashchange", followLink);
byId("search").oninput = byId("doubtful").onchange = refilter;
byId("method").onchange = showMethod;
byId("window").onchange = byId("overlay").onchange = byId("boxes").onchange = showSlice;
byId("against").onchange = viewing(goToDifference);
byId("level").oninput = viewing(viewer => (viewer.position = byId("level").valueAsNumber));
byId("zoom-in").onclick = KEYS["+"];
byId("zoom-out").onclick = KEYS["-"];
byId("accept").onclick = KEYS.a;
byId("reject").onclick = KEYS.r;
byId("scout").onclick = viewing((viewer, event) => viewer.goTo((1 - event.offsetY / event.target.clientHeight) * viewer.size[2]));
byId("slice").onwheel = viewing((viewer, event) => {
  event.preventDefault();
  event.ctrlKey ? viewer.move(event.deltaY < 0 ? 1.2 : 1 / 1.2) : viewer.step(-Math.sign(event.deltaY));
});
byId("slice").onpointermove = event => {
  if (event.buttons) viewing(viewer => viewer.move(1, event.movementX / event.target.clientWidth, event.movementY / event.target.clientHeight))();
};
byId("save").onclick = () =>
  element("a", { href: URL.createObjectURL(new Blob([decisionsAsCsv()], { type: "text/csv" })), download: "review.csv" }).click();
followLink();
