// Latency against the rate at which requests arrive.

function requestRateChart(curves) {
  if (!curves.length) return null;
  const series = curves.slice(0, SERIES).map(({ label, points }, index) => ({
    label: label.replace(/rate[\d.e+]+-|rateauto-/, ""),
    kept: points.filter((point) => known(point.p99)),
    overloaded: points.filter((point) => !known(point.p99)),
    style: { color: `var(--series-${index})` },
  }));
  const limit = sharedValue(curves, "limit"), hasOverload = series.some((each) => each.overloaded.length);
  const x = logScale(series.flatMap((each) => [...each.kept, ...each.overloaded]).map((point) => point.rate));
  const latency = logScale([limit, ...series.flatMap((each) => each.kept).map((point) => point.p99)].filter(known));
  // An endless queue has no place on the axis, so it gets a band of its own above it.
  const y = hasOverload ? { at: (value) => (value === Infinity ? 1 : 0.88 * latency.at(value)), ticks: [...latency.ticks, Infinity] } : latency;
  const showY = (value) => (value === Infinity ? "overload" : briefDuration(value));
  // Several conversions can be overloaded at one rate, so their dots stand side by side.
  function sideways(point) {
    const alike = series.flatMap((each) => each.overloaded).filter((other) => other.rate === point.rate);
    return 10 * (alike.indexOf(point) - (alike.length - 1) / 2);
  }
  const draw = (px, py, box) => [
    known(limit) && [element("line.limit", { x1: box.left, x2: box.right, y1: py(limit), y2: py(limit) }),
      element("text", { x: box.left + 4, y: py(limit) - 5 }, `max_latency ${briefDuration(limit)}`)],
    series.map(({ label, kept, overloaded, style }) => element("g", { style },
      curve(kept.map((point) => [px(point.rate), py(point.p99)])),
      kept.map((point) => [
        point.chosen && element("circle.curve", { cx: px(point.rate), cy: py(point.p99), r: 7 }),
        plain(point.refused ? "g.doubtful" : "g", dot(px(point.rate), py(point.p99),
          `${label}: p99 ${duration(point.p99)} at ${number(point.rate)} requests/s, from ${count(point.calls)} calls`)),
      ]),
      plain("g.doubtful", overloaded.map((point) => dot(px(point.rate) + sideways(point), py(Infinity),
        `${label}: beyond capacity at ${number(point.rate)} requests/s`))))),
  ];
  const hint = [
    "p99 from a request's arrival to its end, against requests per second. Log scales.",
    series.some((each) => each.kept.some((point) => point.chosen)) && "A ring marks the rate that the search chose.",
    series.some((each) => each.kept.some((point) => point.refused))
      && "A hollow dot was turned down, for a miss in that run, in a longer one (real or simulated) or at a lower rate.",
    curves.length > SERIES && `The fastest ${SERIES} of ${curves.length}.`,
  ];
  const title = "Latency against request rate";
  const legend = plain("div.legend", series.map(({ label, style }) => element("span.name", { style }, label)));
  return figure("", title, hint.filter(Boolean).join(" "), plot({ label: title, x, y, showX: brief, showY, height: 280 }, draw), legend);
}
