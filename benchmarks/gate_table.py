"""Turn the runs that benchmarks/gate.py recorded into its table, with further runs replayed from their timings."""

import random
from collections import defaultdict
from itertools import cycle, islice
from statistics import median

from pytest_alma.gate.ref import verdicts

LIMIT = 0.05
MANY_ITEMS = 94
CONDITIONS = ("idle", "load")


class Runs:
    """The recorded runs of one condition."""

    def __init__(self, records, replays):
        self._records = records
        self._replays = replays

    def of(self, gate, commit):
        return [run for run in self._records if (run["gate"], run["commit"]) == (gate, commit)]

    def failed(self, gate, commit):
        return share([run["failed"] for run in self.of(gate, commit)])

    def called(self, verdict, gate, commit):
        return share([item["verdict"] == verdict for run in self.of(gate, commit) for item in run["items"]])

    def measured(self, commit):
        changes = [item["change"] for run in self.of("against", commit) for item in run["items"]]
        return f"{median(changes):+.1%}" if changes else "not run"

    def pairs(self):
        counts = [len(item["pairs"]) for run in self.of("against", "unchanged") for item in run["items"]]
        return f"{sum(counts) / len(counts):.1f} ({sum(counts)} in all)" if counts else "not run"

    def wall_time(self):
        now, earlier = ([run["seconds"] for run in self.of(gate, "unchanged")] for gate in ("against", "earlier"))
        if not now or not earlier:
            return "not run"
        quick, slow = median(now), median(earlier)
        return f"{quick / slow:.2f} ({quick:.0f} s / {slow:.0f} s; {len(now)} and {len(earlier)} runs)"

    def ratio(self, gate, commit, other):
        """Of two times that were taken in one run."""
        runs = self.of(gate, commit)
        times = ", ".join(f"{run['seconds']:.0f} s / {run[other]:.0f} s" for run in runs)
        return f"{median(run['seconds'] / run[other] for run in runs):.2f} ({times})" if runs else "not run"

    def identical(self, gate, commit, planted=False):
        items = [item for run in self.of(gate, commit) for item in run["items"]]
        return share([item["identical"] for item in items if item.get("planted", False) == planted])

    def routes_caught(self):
        items = [item for run in self.of("routes", "planted") for item in run["items"] if item["planted"]]
        return share([item["verdict"] == "slower" for item in items])

    def generations(self):
        runs = self.of("generation", "decoding")
        sides = ([f"{one['verdict']} after {len(one['pairs'])} pairs" for one in run["items"]] for run in runs)
        sizes = (f"{run['prompt']} + {run['tokens']} tokens, decoding {run['extra']:+.0%}" for run in runs)
        return "; ".join(f"{size}: {' / '.join(side)}" for size, side in zip(sizes, sides, strict=True)) or "not run"

    def worse_metrics(self, commit):
        items = [item for run in self.of("against", commit) for item in run["items"]]
        metrics = ([one["outcome"] for one in item["figures"] if one["name"] == "metric"] for item in items)
        return share([outcomes == ["worse"] for outcomes in metrics])

    def undecided_figures(self):
        items = [item for run in self.of("gate-on", "unchanged") for item in run["items"]]
        return share([one["outcome"] == "inconclusive" for item in items for one in item["figures"]])

    def replayed(self, drop, limit, items, count):
        """Verdicts of `count` runs. An item draws from all pairs that were recorded for its model, unchanged."""
        pools, dice = defaultdict(list), random.Random(0)
        for run in self.of("against", "unchanged") + self.of("gate-on", "unchanged"):
            for item in run["items"]:
                pools[item["model"]] += item["pairs"]
        chosen = list(islice(cycle(pool for pool in pools.values() if len(pool) >= verdicts.MOST_PAIRS), items))
        return [[_replay(pool, drop, limit, items, dice) for pool in chosen] for _ in range(count) if chosen]

    def replayed_failures(self):
        return share(["slower" in run for run in self.replayed(0, LIMIT, MANY_ITEMS, self._replays)])

    def replayed_catches(self, drop, limit):
        return share([one == "slower" for run in self.replayed(drop, limit, 10, self._replays // 25) for one in run])


ROWS = [
    (
        "20 items, 2 touched: gated / ungated wall time",
        "at most 1.5",
        lambda r: r.ratio("touched", "2 of 20", "ungated"),
    ),
    ("The same: items called identical", "18 of 20", lambda r: r.identical("touched", "2 of 20")),
    ("Slowdowns by different routes: called identical", "none", lambda r: r.identical("routes", "planted", True)),
    ("The same: called `slower`", "", Runs.routes_caught),
    ("Untouched items beside them: called identical", "", lambda r: r.identical("routes", "planted")),
    (
        "A slower generation: wall time / the earlier release's",
        "at most 0.4",
        lambda r: r.ratio("generation", "decoding", "earlier"),
    ),
    ("The same: its size and the two verdicts", "", Runs.generations),
    ("Unchanged code, all timed: wall time / the earlier release's", "", Runs.wall_time),
    ("The same: runs that fail", "", lambda r: r.failed("against", "unchanged")),
    ("The same with the earlier release", "", lambda r: r.failed("earlier", "unchanged")),
    ("Unchanged code: metrics called worse", "none", lambda r: r.worse_metrics("unchanged")),
    ("The same: items called `inconclusive`", "5%, 20%", lambda r: r.called("inconclusive", "against", "unchanged")),
    ("The same: process pairs per item", "", Runs.pairs),
    (f"The same: replayed runs of {MANY_ITEMS} items that fail", "at most 1 in 1,000", Runs.replayed_failures),
    ("With `gate_on` for memory and `p99`: runs that fail", "none in 30", lambda r: r.failed("gate-on", "unchanged")),
    ("The same: figures called `inconclusive`", "", Runs.undecided_figures),
    ("A 6% drop at a limit of 3%: items caught", "95%, 85%", lambda r: r.called("slower", "against", "6%")),
    ("The same, replayed", "95%, 85%", lambda r: r.replayed_catches(0.06, 0.03)),
    ("The change measured for it", "", lambda r: r.measured("6%")),
    ("A 10% drop: items caught", "95%, 90%", lambda r: r.called("slower", "against", "10%")),
    ("The same, replayed", "95%, 90%", lambda r: r.replayed_catches(0.1, LIMIT)),
    ("The same with the earlier release", "", lambda r: r.called("slower", "earlier", "10%")),
    ("Damaged weights: metrics called worse", "", lambda r: r.worse_metrics("metric")),
    ("Stalls that cost 20%: items caught", "95%", lambda r: r.called("slower", "against", "stalls")),
    ("The change measured for them", "", lambda r: r.measured("stalls")),
    ("Bisect: the right commit", "9 of 10", lambda r: share([run["right"] for run in r.of("bisect", "10%")])),
    ("`--alma-baseline`, unchanged code: runs that fail", "at most 5%", lambda r: r.failed("baseline", "unchanged")),
    (
        "`--alma-baseline`, threefold slowdown: items caught",
        "all",
        lambda r: r.called("slower", "baseline", "threefold"),
    ),
    ("pytest-benchmark, unchanged code: runs that fail", "", lambda r: r.failed("pytest-benchmark", "unchanged")),
    ("The same: items called slower", "", lambda r: r.called("slower", "pytest-benchmark", "unchanged")),
    ("pytest-benchmark, a 10% drop: items caught", "", lambda r: r.called("slower", "pytest-benchmark", "10%")),
]


def share(flags):
    return f"{sum(flags):,} of {len(flags):,} ({sum(flags) / len(flags):.1%})" if flags else "not run"


def render(records, replays):
    tables = []
    for setup in dict.fromkeys(run["setup"] for run in records):
        own = [run for run in records if run["setup"] == setup]
        columns = [Runs([run for run in own if run["condition"] == name], replays) for name in CONDITIONS]
        rows = [[label, target, *map(cell, columns)] for label, target, cell in ROWS]
        rows = [row for row in rows if set(row[2:]) != {"not run"}]
        table = [["What", "Target", "Idle", "Beside a bursty load"], ["---"] * 4, *rows]
        tables.append("\n".join([setup, "", *(f"| {' | '.join(row)} |" for row in table)]))
    return "\n\n".join(tables)


def _replay(pool, drop, limit, items, dice):
    # No pair is drawn twice, since two equal figures would pass for great precision.
    drawn = [(1 + change) * (1 - drop) - 1 for change in dice.sample(pool, verdicts.MOST_PAIRS)]
    return next(filter(None, (verdicts.decide(drawn[:count], limit, items) for count in range(1, len(drawn) + 1))))
