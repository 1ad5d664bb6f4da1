// One card for each test: which conversion to ship, and what it costs.

const LANES = 25;
const SERIES = 8;
const SWEPT_VALUES = /^(bs\d+-)?(callers\d+-)?/;

const isEager = (row) => row.conversion === "EAGER";

function testCard(test, index, legends) {
  const summary = [
    plain("code", test.id), " ", plain("span.muted", test.setting), " ",
    test.choice && plain("span.muted.gist", `Best: ${test.choice}`),
    test.troubles.map((text) => plain("span.tag.bad", text)),
  ];
  return fold("card.test", summary, () => testBody(test, legends), index < 3);
}

function testBody(test, legends) {
  const timed = test.rows.filter((row) => row.rank);
  const measured = test.rows.filter((row) => row.rank || row.status === "success");
  const untimed = test.rows.filter((row) => !row.rank);
  const costs = (title, key, show) => barChart(test, measured, title, key, show);
  const swept = ["batchSize", "callers"].some((key) => new Set(timed.map((row) => row[key])).size > 1);
  // Each value of a sweep has an eager model of its own, so only the throughputs compare.
  const speeds = swept || timed.every(isEager)
    ? [throughputChart(test, timed), speedupChart(test, timed.filter((row) => !isEager(row)))]
    : speedupChart(test, timed);
  return [
    timed.length > 0 && recommendation(test),
    test.saved && copyableBlock("Code", test.code),
    speeds,
    test.tables.map(sideTable),
    scaleNote(timed, legends),
    requestRateChart(test.requestRates),
    plain("div.pair",
      metricChart(test, timed),
      errorChart(test, timed),
      sweepCharts(test, timed, "batchSize", "batch size", "callers", (value) => `callers${value}-`),
      sweepCharts(test, timed, "callers", "callers", "batchSize", (value) => `bs${value}-`),
      latencyChart(test, timed),
      costs("Conversion time", "conversionTime", duration),
      costs("Peak memory", "memory", bytes),
      costs("Peak device memory", "deviceMemory", bytes)),
    test.inputs.length > 0 && plain("div.inputs", test.inputs.map(inputsPart)),
    untimed.length > 0 && fold("", `Not timed (${count(untimed.length)})`, () => untimedList(untimed), !timed.length),
    test.notes.length > 0 && fold("", "Precision, sizes and notes", () => definitions(test.notes), test.rows.some((row) => row.doubts)),
    test.code && !test.saved && fold("", "Code for the best conversion", () => copyableBlock("Code", test.code)),
  ];
}

function sideTable({ title, legend, headings, rows, is_dense: isDense }) {
  const name = capital(title), body = rows.map(([label, ...cells]) => [label, ...cells.map((text) => text.replace(/x$/, "\u00d7"))]);
  return figure("", name, capital(legend.replace(`${name}: `, "")), dataTable(isDense ? "phases" : "", name, ["Conversion", ...headings].map(capital), body));
}

function inputsPart({ title, shapes, latencies }) {
  const listed = plain(shapes.length > 1 ? "ol" : "ul", shapes.map((shape) => plain("li", plain("code", shape))));
  if (!latencies.length) return figure("", title, null, listed);
  const headings = ["Conversion", ...shapes.map((_, index) => `Shape ${index + 1}`)];
  const cell = (pair) => (pair ? [duration(pair[0]), plain("div.muted", duration(pair[1]))] : "\u2013");
  const table = dataTable("", "Latency by shape", headings, latencies.map(([label, pairs]) => [label, ...pairs.map(cell)]));
  return [figure("", title, null, listed), figure("", "Latency by shape", "Median per call, and p99 below it.", table)];
}

function recommendation(test) {
  const choice = test.choice ? [plain("strong", "Best: "), test.choice] : plain("strong", "No conversion qualifies.");
  return plain(`div.banner.${test.choice ? "good" : ""}`, choice, test.caveats.map((text) => plain("p.muted", text)));
}

function untimedList(rows) {
  const checked = (row) => row.reason ?? (known(row.error) ? `output error ${errorText(row.error)}` : "not checked");
  return definitions(rows.map((row) => [[row.label, tag(row.outcome)], [checked(row), metricFigure(row)]]));
}

function toneOf(test, row) {
  if (row.status === "failed") return "bad";
  return row.rank && row.rank === test.best ? "good" : isEager(row) ? "plain" : "";
}

const nameOf = (row) => [plain("span.rank", row.rank && String(row.rank)), row.label];

function taggedName(test, row) {
  const tags = [row.rank === test.best && "best", row.outcome !== "passed" && row.outcome, row.noisy && "noisy", row.fellBack && "fell back"];
  return [nameOf(row), [...tags, ...(row.doubts ?? [])].filter(Boolean).map(tag)];
}

const metricFigure = (row) => known(row.metric) && plain("span.metric", ` \u00b7 metric ${row.metricText}`);
const wideKind = (rows) => (rows.some((row) => known(row.metric)) ? "wide.with-metric" : "wide");

function throughputChart(test, rows) {
  if (!rows.length) return null;
  const scale = linearScale(rows.map((row) => row.throughput));
  const build = (row) => lane(taggedName(test, row), mark(`bar.${toneOf(test, row)}`, scale, 0, row.throughput),
    [plain("strong", `${number(row.throughput)}/s`), known(row.p99) && ` \u00b7 p99 ${duration(row.p99)}`, metricFigure(row)]);
  return figure(wideKind(rows), "Throughput", `${capital(test.counted)} per second.`, pagedList(rows, LANES, build), axisLane(scale, brief));
}

function speedupChart(test, timed) {
  const rows = timed.filter((row) => known(row.speedup));
  if (!rows.length) return null;
  // One wild interval must not squeeze all the bars.
  const scale = linearScale([1, ...rows.map((row) => Math.min(row.speedupInterval?.[1] ?? row.speedup, 1.25 * row.speedup))]);
  const build = (row) => {
    const bounds = row.speedupInterval;
    return lane(
      taggedName(test, row),
      [mark(`bar.${toneOf(test, row)}`, scale, 0, row.speedup), mark("rule", scale, 1), bounds && mark("whisker", scale, ...bounds)],
      [plain("strong", ratio(row.speedup)), bounds && plain("span.muted", ` ${bounds.map(number).join("\u2013")}`),
        ` \u00b7 ${number(row.throughput)}/s`, metricFigure(row)]);
  };
  const hint = `With its 95% interval. The line is eager with the same batch size, callers and device. Ranked by ${test.counted} per second.`;
  return figure(wideKind(rows), "Speed-up over eager", hint, pagedList(rows, LANES, build), axisLane(scale, (tick) => `${brief(tick)}\u00d7`));
}

function barChart(test, measured, title, key, show) {
  const rows = measured.filter((row) => known(row[key]));
  const top = largest(rows.map((row) => row[key]));
  if (top <= 0) return null;
  const scale = { at: (value) => clamped(value / top) };
  const build = (row) => lane(nameOf(row), mark(`bar.${toneOf(test, row)}`, scale, 0, row[key]), show(row[key]));
  return figure("", title, null, pagedList(rows, LANES, build));
}

function latencyChart(test, timed) {
  const rows = timed.filter((row) => known(row.p50));
  if (!rows.length) return null;
  const percentile = (row, wanted) => row.quantiles[Math.round((wanted / 100) * (row.quantiles.length - 1))] ?? row.p50;
  const scale = logScale(rows.flatMap((row) => [percentile(row, 5), row.p99]));
  const build = (row) => lane(nameOf(row), [
    mark("whisker", scale, percentile(row, 5), percentile(row, 95)),
    mark(`bar.${toneOf(test, row)}`, scale, percentile(row, 25), percentile(row, 75)),
    mark("median", scale, row.p50),
    mark("dot", scale, row.p99),
  ], [duration(row.p50), plain("span.muted", `, ${duration(row.p99)}`)]);
  const waiting = test.requestRates.length ? "With the wait in the queue. " : "";
  const hint = `${waiting}Median and p99 (dot). Box: p25 to p75. Whiskers: p5 to p95. Log scale.`;
  const sparse = { ...scale, ticks: scale.ticks.filter((_, index) => scale.ticks.length < 3 || index % 2 === 0) };
  return figure("", "Latency per call", hint, pagedList(rows, LANES, build), axisLane(sparse, briefDuration));
}

// One line for each conversion in each place, and for each value of the other sweep.
function sweepCharts(test, timed, key, name, otherKey, prefix) {
  const distinct = (field) => [...new Set(timed.map((row) => row[field]).filter(known))].sort((a, b) => a - b);
  const crossed = distinct(otherKey).length > 1, groups = new Map();
  for (const row of timed.filter((row) => known(row[key]))) {
    const label = (crossed ? prefix(row[otherKey]) : "") + row.label.replace(SWEPT_VALUES, "");
    (groups.get(label) ?? groups.set(label, []).get(label)).push(row);
  }
  const all = [...groups].filter(([, rows]) => new Set(rows.map((row) => row[key])).size > 1);
  if (!all.length) return null;
  const series = all.slice(0, SERIES).map(([label, rows], index) => (
    { label, rows: rows.sort((a, b) => a[key] - b[key]), style: { color: `var(--series-${index})` } }));
  const axis = { key, x: ordinalScale(distinct(key)), cut: all.length > SERIES ? ` The fastest ${SERIES} of ${all.length}.` : "" };
  return [
    sweepChart(`Throughput against ${name}`, `${capital(test.counted)} per second.`, series, axis, "throughput", linearScale, brief),
    sweepChart(`Latency against ${name}`, "p99 per call. Log scale.", series, axis, "p99", logScale, briefDuration),
  ];
}

function sweepChart(title, hint, series, { key, x, cut }, measure, scaleOf, show) {
  const points = ({ rows }) => rows.filter((row) => known(row[measure]));
  const y = scaleOf(series.flatMap(points).map((row) => row[measure]));
  const drawing = plot({ label: title, x, y, showX: count, showY: show }, (px, py) => series.map((each) => element("g", { style: each.style },
    curve(points(each).map((row) => [px(row[key]), py(row[measure])])),
    points(each).map((row) => dot(px(row[key]), py(row[measure]), `${row.label}: ${show(row[measure])}`)))));
  const legend = plain("div.legend", series.map(({ label, style }) => element("span.name", { style }, label)));
  return figure("", title, hint + cut, drawing, legend);
}
