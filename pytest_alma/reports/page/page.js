// The page's sections, in the order in which a reviewer needs them.

function gateSection({ verdicts, reference, verdictCounts }) {
  const reaches = verdicts.flatMap((entry) => [entry.change, entry.limit, ...(entry.interval ?? [])]).filter(known).map(Math.abs);
  const reach = Math.min(1, 1.1 * largest([0.05, ...reaches]));
  const scale = linearScale([-reach, reach]);
  const anyTimed = verdicts.some((entry) => known(entry.change));
  const hint = [
    `${verdictCounts}.`, anyTimed && "Whiskers show the interval, and the dashed line the drop that is allowed.",
    verdicts.some((entry) => entry.identical) && "An identical item used nothing that differs between the two commits, so they were not timed against each other.",
  ].filter(Boolean).join(" ");
  const axis = anyTimed && axisLane(scale, (tick) => `${tick > 0 ? "+" : ""}${brief(100 * tick)}%`);
  const entries = pagedList(verdicts, LANES, (entry, index) => gateEntry(entry, scale, index));
  return plain("div.card", figure("gate", `Throughput against ${reference}`, hint, entries, axis));
}

function gateEntry(entry, scale, index) {
  const [before, after, change, interval] = entry.cells;
  const compared = known(entry.change);
  const marks = compared && [
    mark(`bar.${TONES[entry.verdict] ?? "plain"}`, scale, 0, entry.change), mark("rule", scale, 0),
    mark("limit", scale, -entry.limit), entry.interval && mark("whisker", scale, ...entry.interval),
  ];
  const figures = compared
    ? [plain("strong", change), entry.interval && plain("span.muted", ` ${interval}`), plain("div.muted", `${before} \u2192 ${after} ${entry.counted}/s`),
      plain("div.muted", `allowed drop ${exact(100 * entry.limit)}%`)]
    : after !== "-" && plain("span.muted", `${after} ${entry.counted}/s`);
  // Beside "worse", a tag that says "unchanged" would read as a contradiction.
  const tags = [...new Set([entry.standing === "worse" ? "worse" : entry.verdict, entry.standing, entry.identical && "identical"])].filter(Boolean).map(tag);
  const explained = entry.remarks.length + entry.operators.length + entry.timedBecause.length > 0;
  return plain("div.entry", lane([entry.id, tags], marks, figures),
    entry.findings.map((text) => plain("p.finding", text)),
    explained && fold("", "Why", () => causes(entry), entry.standing === "slower" && index < 5));
}

function causes({ remarks, operators, timedBecause }) {
  return [
    remarks.map((remark) => plain("p", remark)),
    operators.length > 0 && dataTable("", "Operators", ["Operator, per call", "Before", "After", "Change", "Calls"], operators),
    timedBecause && plain("p.muted", `Timed because ${timedBecause}`),
  ];
}

function failureCard(row, index) {
  const summary = [plain("code", row.id), tag(row.outcome)];
  const body = () => [plain("div.banner.bad", row.reason ?? "No reason was recorded."), row.log && copyableBlock("Log", row.log)];
  return fold("card.failure", summary, body, index < 3);
}

function trendCard({ id, setting, points, steps, doubtful, counted, judged, unconfirmed, explanation }, index) {
  const x = ordinalScale(range(points.length), 3);
  // One wild interval must not flatten the curve, so it ends in an arrow.
  const highest = largest(points.map((point) => point.value));
  const y = linearScale(points.map(({ value, interval }) => Math.max(value, Math.min(interval?.[1] ?? 0, 2 * highest))));
  const beyond = (interval) => interval?.[1] > y.ticks.at(-1);
  const tone = (step) => (step.change < 0 ? "bad" : "good");
  const stepText = (step) => `${percent(step.change)} from ${points[step.index].commit}`;
  const label = `Throughput over ${points.length} commits. Steps: ${steps.map(stepText).join(", ") || "none"}.`;
  const draw = (px, py, box) => [
    steps.map((step) => {
      const between = (px(step.index - 1) + px(step.index)) / 2;
      const text = element("text", { x: between, y: box.top - 5, "text-anchor": "middle" }, percent(step.change));
      return plain(`g.step.${tone(step)}`, upright("", between, box), text);
    }),
    element("g", { style: { color: "var(--accent)" } },
      curve(points.map((point, at) => [px(at), py(point.value)])),
      points.map(({ commit, value, interval }, at) => plain(`g.${doubtful.includes(at) ? "doubtful" : ""}`,
        interval && element("line.spread", { x1: px(at), x2: px(at), y1: py(interval[0]), y2: py(interval[1]) }),
        beyond(interval) && element("polyline.curve.onward", { points: [px(at) - 5, box.top + 5, px(at), box.top - 2, px(at) + 5, box.top + 5].join(" ") }),
        dot(px(at), py(value), `${commit}: ${number(value)} ${counted}/s${interval ? ` (${interval.map(number).join(" to ")})` : ""}`)))),
  ];
  const summary = [plain("code", id), steps.map((step) => plain(`span.tag.${tone(step)}`, stepText(step))),
    unconfirmed && plain("span.tag.warn", `${percent(unconfirmed)}, unconfirmed`), !judged && tag("not judged")];
  const hint = [
    `${setting}.`, doubtful.length && "A hollow point was too noisy to count towards a step.",
    points.some((point) => beyond(point.interval)) && "An interval with an arrow goes on beyond the axis.",
  ].filter(Boolean).join(" ");
  const chart = () => [
    explanation && plain("p.explanation", explanation),
    figure("", `${capital(counted)} per second`, hint, plot({ label, x, y, showX: (at) => points[at].commit, showY: brief, height: 190 }, draw)),
  ];
  return fold("card.trend", summary, chart, index < 3);
}

function page(data) {
  const rows = data.tests.flatMap((test) => test.rows.map((row) => ({ ...row, test: test.id, counted: test.counted })));
  const failures = rows.filter((row) => row.status === "failed" || row.status === "error");
  const testText = (test) => `${test.id} ${test.rows.map((row) => `${row.label} ${searchText(row)}`).join(" ")}`;
  const card = (test, index) => testCard(test, index, data.legends);
  const sections = [
    ["change", "Change", data.verdicts, () => gateSection(data)],
    ["trends", "Trends", data.trends, () => searchableList("Filter trends", data.trends, 20, (trend) => trend.id, trendCard)],
    ["tests", "Tests", data.tests, () => searchableList("Filter tests", data.tests, 20, testText, card)],
    ["failures", "Failures", failures, () => searchableList("Filter failures", failures, 20, searchText, failureCard)],
    ["results", "All results", rows, () => resultsTable(rows, data.legends)],
    ["machines", "Machines and versions", data.machines, () => pagedList(data.machines, 10, (facts) => plain("div.card", definitions(facts)))],
  ].filter(([, , items]) => items.length > 0);
  return [
    plain("header",
      plain("div.brand", "pytest-alma"), plain(`h1.${data.bad ? "bad" : ""}`, data.headline),
      plain("div.muted", data.sources.slice(0, 5).join("; ")),
      element("nav", { "aria-label": "Sections" }, sections.map(([id, title]) => element("a", { href: `#${id}` }, title)))),
    ...data.notices.map((notice) => element("div.banner", { role: "note" }, notice)),
    ...sections.map(([id, title, , build]) => element("section", { id }, plain("h2", title), build())),
  ];
}

document.querySelector("main").replaceChildren(...page(JSON.parse(document.getElementById("data").textContent)));
