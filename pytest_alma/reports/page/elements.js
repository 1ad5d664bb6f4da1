// Building blocks. Strings only ever become text nodes, so no id or log can be markup.

const SVG_TAGS = new Set(["svg", "g", "line", "circle", "polyline", "text", "title"]);

// `kind` is a tag name and its classes, as in "div.card.wide". Children that are null or false are left out.
function element(kind, attributes, ...children) {
  const [tag, ...classes] = kind.split(".").filter(Boolean);
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const plain = (kind, ...children) => element(kind, null, ...children);
const known = (value) => value !== undefined && value !== null;

const TONES = { slower: "bad", worse: "bad", failed: "bad", error: "bad", faster: "good", passed: "good", best: "good",
  accepted: "warn", "not judged": "warn", inconclusive: "warn", incomparable: "warn", noisy: "warn", "fell back": "warn", questionable: "warn", optimistic: "warn" };
const tag = (word) => plain(`span.tag.${TONES[word] ?? ""}`, word);

// Its body is built when it is first opened.
function fold(kind, summary, build, open = false) {
  const node = plain(`details.${kind}`, plain("summary", summary));
  const fill = () => node.open && node.children.length === 1 && node.append(plain("div", build()));
  node.addEventListener("toggle", fill);
  node.open = open;
  fill();
  return node;
}

// Appends `size` items to `list`, and returns the button that appends more.
function paged(list, items, size, build) {
  let shown = 0;
  const button = element("button.more", { type: "button", onclick: () => focusOn(showMore()) });
  function showMore() {
    const added = items.slice(shown, shown + size).map((item, index) => build(item, shown + index));
    list.append(...added);
    shown += added.length;
    button.textContent = `Show more (${count(items.length - shown)} left)`;
    button.hidden = shown >= items.length;
    return added[0];
  }
  showMore();
  return button;
}

function focusOn(node) {
  node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

function pagedList(items, size, build) {
  const list = plain("div");
  return [list, paged(list, items, size, build)];
}

const matcher = (query) => {
  const words = query.toLowerCase().split(/\s+/);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
};

// What a filter finds a result by. It holds every word that the page uses for the outcome, such as "2 errors".
const outcomeWords = (row) => [row.outcome, row.verdict, row.status === "failed" && "failed", row.identical && "identical"].filter(Boolean);
const searchText = (row) => [row.id, row.device, row.outcome === "error" && "errors", ...outcomeWords(row), row.doubts, row.reason].filter(Boolean).join(" ");

// A paged list, with a filter once it is long. `textOf` gives what the filter searches.
function searchableList(label, items, size, textOf, build) {
  const body = plain("div", pagedList(items, size, build));
  function filter(event) {
    const matches = matcher(event.target.value);
    const found = items.filter((item) => matches(textOf(item)));
    body.replaceChildren(plain("div", found.length ? pagedList(found, size, build) : plain("p.muted", "Nothing matches.")));
  }
  const input = element("input", { type: "search", placeholder: label, "aria-label": label, oninput: filter });
  return [items.length > 5 && plain("div.controls", input), body];
}

// Where a table is too wide for its place, each row becomes a block with its own headings.
function fitted(table) {
  // It has no height, so a change of the table's form does not set off its observer again.
  const ruler = plain("div");
  function fit() {
    table.classList.remove("stacked");
    table.classList.toggle("stacked", table.offsetWidth > ruler.offsetWidth + 1);
  }
  new ResizeObserver(fit).observe(ruler);
  new MutationObserver(fit).observe(table.tBodies[0], { childList: true });
  return plain("div", ruler, table);
}

// Each row starts with its name.
function dataTable(kind, label, headings, rows) {
  const header = plain("tr", headings.map((text) => element("th", { scope: "col" }, text)));
  const row = ([name, ...cells]) => plain("tr", plain("td", name), cells.map((cell, at) => element("td", { "data-title": headings[at + 1] }, cell)));
  return fitted(element(`table.${kind}`, { "aria-label": label }, plain("thead", header), plain("tbody", rows.map(row))));
}

const textBlock = (label, text) => element("pre", { tabindex: 0, role: "group", "aria-label": label }, text);

// The clipboard API is missing on a CI server without HTTPS, and copying the selection is not.
function copyableBlock(label, text) {
  const block = textBlock(label, text);
  function copy({ target }) {
    getSelection().selectAllChildren(block);
    const copied = document.execCommand("copy");
    if (copied) getSelection().removeAllRanges();
    target.textContent = copied ? "Copied" : "Selected";
  }
  const reset = ({ target }) => { target.textContent = "Copy"; };
  return plain("div.copyable", element("button", { type: "button", "aria-live": "polite", onclick: copy, onblur: reset }, "Copy"), block);
}

function scaleNote(rows, { commonSpeed, requestRate }) {
  const has = (key) => rows.some((row) => known(row[key]));
  const said = [has("measured") && commonSpeed, has("requestRate") && requestRate].filter(Boolean);
  return said.length > 0 && plain("p.muted.scale", said.join(" "));
}

const definitions = (pairs) => plain("dl", pairs.map(([term, text]) => [plain("dt", term), plain("dd", text)]));

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const count = (value) => WHOLE.format(value);
const number = (value) => (Math.abs(value) >= 99.95 ? count(value) : value === 0 ? "0" : value.toPrecision(3));
const brief = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;
const exact = (value) => String(+value.toPrecision(5));
const ratio = (value) => `${number(value)}\u00d7`;
const percent = (value) => `${value < 0 ? "" : "+"}${(100 * value).toFixed(1)}%`;
const errorText = (value) => (value === 0 ? "0" : value < 1e-3 ? value.toExponential(0) : String(+value.toPrecision(2)));
const inUnits = (units) => (value, show = number) => {
  const [scale, unit] = units.find(([least]) => value >= least) ?? units.at(-1);
  return value === 0 ? "0" : `${show(value / scale)}\u00a0${unit}`;
};
const duration = inUnits([[1, "s"], [1e-3, "ms"], [1e-6, "\u00b5s"]]);
const bytes = inUnits([[1e9, "GB"], [1e6, "MB"], [1e3, "kB"]]);
const briefDuration = (value) => duration(value, brief);

const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
