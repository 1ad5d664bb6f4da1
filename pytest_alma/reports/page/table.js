// Every result in one table that can be sorted and filtered.

// Where the tests count different things, the unit moves from the heading to each cell.
const allColumns = (counted) => [
  ["Benchmark", "id"], ["Status", "outcome", tag], ["Device", "device", String], ["Batch", "batchSize", count],
  [counted ? `${capital(counted)}/s` : "Throughput", "throughput", number], ["Speed-up", "speedup", ratio], ["Requests/s", "requestRate", number],
  ["p50", "p50", duration], ["p99", "p99", duration],
  [counted ? `Measured ${counted}/s` : "Measured", "measured", number], ["Error", "error", errorText],
  ["Metric", "metric"], ["Convert", "conversionTime", duration],
  ["Memory", "memory", bytes], ["Device memory", "deviceMemory", bytes], ["Change", "change", percent], ["Verdict", "verdict", tag],
];

// Rows without the value come last, whichever the direction.
function sorted(rows, key, direction) {
  const compare = (a, b) => direction * ((a[key] > b[key]) - (a[key] < b[key]));
  return rows.filter((row) => known(row[key])).sort(compare).concat(rows.filter((row) => !known(row[key])));
}

// Its start is in view, and the rest and the log unfold.
function reasonOf({ reason, log, status }) {
  if (status === "success") return null;
  const start = (reason ?? "No reason was recorded.").split("\n")[0], cut = start.length > 120;
  if (!log && !cut && !reason?.includes("\n")) return plain("div.reason", start);
  return fold("reason", cut ? `${start.slice(0, 117)}...` : start, () => [plain("p", reason), log && copyableBlock("Log", log)]);
}

function shown(row, key, show) {
  if (key === "metric") return row.metricText;
  return show(key === "verdict" && row.identical ? "identical" : row[key]);
}

function resultsTable(rows, legends) {
  const counted = sharedValue(rows.filter((row) => known(row.throughput)), "counted");
  const unit = (row, key) => !counted && ["throughput", "measured"].includes(key) && plain("div.muted", `${row.counted}/s`);
  const columns = allColumns(counted).filter(([, key]) => rows.some((row) => known(row[key])));
  const outcomes = [...new Set(rows.flatMap(outcomeWords))].sort();
  const query = element("input", { type: "search", placeholder: "Filter results", "aria-label": "Filter results", oninput: update });
  const outcome = element("select", { "aria-label": "Status or verdict", onchange: update },
    element("option", { value: "" }, "Any outcome"), outcomes.map((word) => plain("option", word)));
  const tally = element("span.muted", { role: "status" });
  const headers = columns.map(([title, key]) => element("th", { scope: "col" },
    element("button", { type: "button", onclick: (event) => sortBy(key, event.target.parentNode) }, title)));
  const body = plain("tbody"), footer = plain("div");
  let ordered = rows;

  function sortBy(key, header) {
    const now = header.getAttribute("aria-sort");
    const descending = now ? now === "ascending" : rows.some((row) => typeof row[key] === "number");
    headers.forEach((each) => each.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    ordered = sorted(rows, key, descending ? -1 : 1);
    update();
  }

  function update() {
    const matches = matcher(query.value);
    const found = ordered.filter((row) => (!outcome.value || outcomeWords(row).includes(outcome.value))
      && matches(searchText(row)));
    const cells = (row) => [
      plain("td", plain("div.muted", row.test), row.label, reasonOf(row)),
      columns.slice(1).map(([title, key, show]) => (known(row[key])
        ? element("td", { "data-title": title }, shown(row, key, show), unit(row, key))
        : plain("td.missing", "\u2013"))),
    ];
    body.replaceChildren();
    footer.replaceChildren(paged(body, found, 100, (row) => plain("tr", cells(row))));
    tally.textContent = `${count(found.length)} of ${count(rows.length)} results`;
  }

  update();
  const table = element("table.results", { "aria-label": "All results" }, plain("thead", plain("tr", headers)), body);
  return plain("div.card", plain("div.controls", query, outcome, tally), fitted(table), footer,
    scaleNote(rows, legends));
}
