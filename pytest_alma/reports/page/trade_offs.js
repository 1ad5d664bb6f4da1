// Speed against quality: the user's metric, and the output error.

const BADGES = 40;

// The value that all rows have, if they agree.
function sharedValue(rows, key) {
  const values = new Set(rows.map((row) => row[key]));
  return values.size === 1 ? rows[0][key] : undefined;
}

// Exact outputs have no place on a log scale, so they get a column of their own at its left.
function errorScale(errors) {
  const log = logScale(errors);
  return { at: (value) => (value > 0 ? 0.2 + 0.8 * log.at(value) : 0.05), ticks: [0, ...log.ticks] };
}

function errorChart(test, timed) {
  const rows = timed.filter((row) => known(row.error));
  const shared = sharedValue(rows, "budget"), budget = shared < 10 ? shared : undefined;
  return tradeOffChart(test, rows, {
    name: "output error", key: "error", better: "closer to eager", showX: errorText,
    x: errorScale([1e-7, 0.1, budget, ...rows.map((row) => row.error)]),
    isOnFrontier: (row) => row.frontier, quality: (row) => `error ${errorText(row.error)}${row.worstOutput ?? ""}`,
    limit: budget, limitText: known(budget) && `error budget ${errorText(budget)}`,
  });
}

function metricChart(test, timed) {
  const rows = timed.filter((row) => known(row.metric));
  const [limit, reference] = ["metricLimit", "referenceMetric"].map((key) => sharedValue(rows, key));
  return tradeOffChart(test, rows, {
    name: "the metric", key: "metric", better: "higher in the metric", showX: exact,
    x: closeScale([limit, reference, ...rows.map((row) => row.metric)].filter(known)),
    isOnFrontier: (row) => row.metricFrontier, quality: (row) => `metric ${row.metricText}`,
    limit, limitText: known(limit) && `limit ${exact(limit)}`, reference,
  });
}

function tradeOffChart(test, rows, { name, key, better, x, showX, isOnFrontier, quality, limit, limitText, reference }) {
  if (rows.length < 2 || rows.every(isEager)) return null;
  const frontier = rows.filter(isOnFrontier);
  const weight = (row) => (row.rank === test.best ? 2 : isOnFrontier(row) ? 1 : 0);
  const ordered = [...rows].sort((a, b) => weight(b) - weight(a));
  const y = linearScale(rows.map((row) => 1.12 * row.throughput));
  const tone = (row) => (isOnFrontier(row) ? "good" : row.status === "failed" ? "bad" : "plain");
  const marker = ({ row, x, y, badge }) => plain(`g.badge.${tone(row)}`,
    plain("title", `${row.label}: ${number(row.throughput)} ${test.counted}/s, ${quality(row)}`),
    (!badge || badge.moved) && element("circle.spot", { cx: x, cy: y, r: 3 }),
    badge && [element("circle.number", { cx: badge.x, cy: badge.y, r: BADGE }),
      element("text", { x: badge.x, y: badge.y + 4, "text-anchor": "middle" }, String(row.rank))]);
  function draw(px, py, box) {
    const divide = known(limit) ? px(limit) : undefined;
    const spots = ordered.map((row) => ({ row, label: row.label, x: px(row[key]), y: py(row.throughput) }));
    const points = withBadges(spots, BADGES, box, divide);
    return [
      known(reference) && upright("rule", px(reference), box),
      known(limit) && [upright("limit", divide, box),
        element("text", { x: divide, y: box.top - 5, "text-anchor": x.at(limit) > 0.5 ? "end" : "start" }, limitText)],
      plain("g.good", curve(frontier.map((row) => [px(row[key]), py(row.throughput)]))),
      points.map(({ x, y, badge }) => badge?.moved && element("line.leader", { x1: x, y1: y, x2: badge.x, y2: badge.y })),
      namePlaces(points.filter(({ row }) => weight(row)), points, box, divide).map((place) => (
        element("text.callout", { x: place.x, y: place.y + 4, "text-anchor": "middle" }, place.label))),
      points.reverse().map(marker),
    ];
  }
  const label = `Throughput against ${name}. Best trade-offs: ${frontier.map((row) => row.label).join(", ")}.`;
  const hint = [
    `${capital(test.counted)} per second, by rank. Filled: nothing that passed is both faster and ${better}.`,
    "In a crowd, the dot is the figure and a line leads to its number.",
    known(reference) && "The solid line is the unconverted model's metric.",
    rows.length > BADGES && `${BADGES} of the ${count(rows.length)} points are numbered.`,
  ];
  const drawing = plot({ label, x, y, showX, showY: brief, height: rows.length > 12 ? 340 : 250 }, draw);
  return figure("trade-off", `Speed against ${name}`, hint.filter(Boolean).join(" "), drawing);
}
