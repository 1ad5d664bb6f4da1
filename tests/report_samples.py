"""Made-up results for the tests of the reports."""

from dataclasses import replace
from pathlib import Path

from pytest_alma.results import (
    Arrivals,
    Comparison,
    FigureChange,
    Interval,
    Latency,
    Machine,
    OperatorChange,
    Phase,
    Rank,
    RateRun,
    Result,
    Round,
    Source,
    cautions,
)
from pytest_alma.results.cautions import Caution

REAL_FILE = Path(__file__).parent / "samples" / "results-v1.json"
MACHINE = Machine("runner", "Linux", "x86_64", "Some CPU", 2)
HOSTILE = (
    "</script><script>window.attacked=1</script><img src=x onerror=window.attacked=1><!--"
    " [a](https://example.com) ![b](c) **d** `e` | @everyone www.example.com </details> &amp; \x1b[2J\x07\n# f \u202e"
)


def result(conversion="EAGER", throughput=100.0, test="test_m.py::test_net", prefix="", **fields):
    timed = throughput is not None
    call = 8 / throughput if timed else 0
    quantiles = tuple(call * (0.9 + step / 100) for step in range(21))
    defaults = {
        "test": test,
        "device": "cpu",
        "threads": 1,
        "callers": 1,
        "batch_size": 8,
        "throughput": throughput,
        "throughput_interval": Interval(throughput * 0.99, throughput * 1.01) if timed else None,
        "speedup": throughput / 100 if timed else None,
        "speedup_interval": Interval(throughput * 0.0098, throughput * 0.0102) if timed else None,
        "latency": Latency(call, call, call * 1.08, call * 1.1, quantiles) if timed else None,
        "conversion_time": 1.5,
        "output_error": 0.0,
        "error_budget": 0.05,
        "machine": MACHINE,
        "source": Source("2026-01-01T00:00:00+00:00", "a" * 40, "main", False),
    }
    defaults["cautions"] = cautions.from_words(fields.pop("warnings", ()), fields.pop("notes", ()))
    return replace(Result(f"{test}[{prefix}{conversion}]", conversion, "success", **defaults), **fields)


def paired(conversion, speedup, machine_at=1.0, *, eager=100.0, margin=0.01, **fields):
    """A row that was timed while the machine ran at `machine_at` times its usual speed."""
    reference = eager * machine_at
    own = speedup * reference
    if conversion == "EAGER":
        timing = {"rounds": (Round(own, 1),) * 8, "speedup_interval": None}
    else:
        interval = Interval(speedup / (1 + margin), speedup * (1 + margin))
        timing = {"rounds": (Round(own, 1, reference, 1),) * 8, "speedup_interval": interval}
    return result(conversion, own, speedup=speedup, **{**timing, **fields})


def on_ranks(conversion, speedup, **fields):
    """Two ranks with a thread each."""
    ranks = (Rank("cpu", 30_000_000, None, 0.1), Rank("cpu", 20_000_000, None, 0.14))
    scaling = {"scaling_efficiency": 0.85, "scaling_efficiency_interval": Interval(0.83, 0.87), "ranks": ranks}
    return paired(
        conversion, speedup, **{"processes": 2, "eager_threads": 2, "communication_share": 0.12, **scaling, **fields}
    )


def drifted(**fields):
    """By measured throughput, the order of these is the reverse of the true one."""
    rows = [("FAST", 1.5, 0.5), ("FAIR", 1.2, 1.0), ("EAGER", 1.0, 1.3)]
    return [paired(*row, **fields) for row in rows]


def cautioned(**texts):
    """The fields of a result that has one caution of each of these kinds."""
    return {"cautions": tuple(Caution(kind, text) for kind, text in texts.items())}


def scored(conversion, speedup, metric, limit=0.9, **fields):
    """The unconverted model's metric is 0.91."""
    if limit is not None and metric < limit:
        fields = {"status": "failed", "reason": f"the metric is {metric}, below min_metric={limit}", **fields}
    return paired(conversion, speedup, metric=metric, reference_metric=0.91, metric_limit=limit, **fields)


def classifier(limit=0.9):
    """The fastest row loses too much accuracy, and the next keeps it with a large L2 error."""
    return [
        scored("EAGER", 1.0, 0.91, limit),
        scored("ONNX_CPU", 1.3, 0.91, limit, output_error=1e-6),
        scored("OPENVINO_INT8", 2.6, 0.9065, limit, output_error=0.2, worst_output="output.logits"),
        scored("ONNX_INT8", 3.0, 0.85, limit, output_error=0.04),
    ]


def by_shape(conversion, speedup, machine_at=1.0, lengths=(64, 16)):
    """At the machine's usual speed, eager takes a millisecond for each token."""
    seconds = {f"8x{length}": length / 1000 / speedup / machine_at for length in lengths}
    latencies = {shape: Latency(each, each, each, 2 * each) for shape, each in seconds.items()}
    return paired(conversion, speedup, machine_at, inputs=tuple(seconds), latency_by_shape=latencies)


def slower(conversion="JIT_TRACE", **fields):
    comparison = Comparison(
        "origin/main",
        0.05,
        throughput=80.0,
        reference_throughput=100.0,
        change=-0.2,
        interval=Interval(-0.23, -0.17),
        operators=(OperatorChange("aten::addmm", 1e-3, 3e-3, 2, 6),),
        differences=("graph breaks: 0 -> 2",),
    )
    fields = {"status": "failed", "reason": "20% slower", "verdict": "slower", "comparison": comparison, **fields}
    return result(conversion, 80.0, **fields)


def gated(conversion="EAGER", verdict="unchanged", change=0.0, status="success", **found):
    """Its own measurement saw 100 samples/s, and the gate 200 at the ref."""
    interval = Interval(change - 0.01, change + 0.01)
    comparison = Comparison("main", 0.05, 200 * (1 + change), 200.0, change, interval, **found)
    reason = "it missed a limit" if status == "failed" else None
    return result(conversion, verdict=verdict, comparison=comparison, status=status, reason=reason)


def more_memory(outcome="worse", limit=0.1):
    return FigureChange("peak_memory", outcome, limit, 100e6, 200e6, 1.0)


def at_commit(number, *results):
    source = Source(f"2026-01-{number + 1:02}T00:00:00+00:00", f"{number:02}" * 20, "main", False)
    return [replace(each, source=source) for each in results]


def everywhere(text):
    """Results that have `text` in every field that holds any."""
    comparison = replace(
        slower().comparison,
        reference=text,
        reason=text,
        notes=(text,),
        differences=(text,),
        figures=(FigureChange(text, "worse", 0.1, reason=text), FigureChange(text, "changed")),
        loosened=(text,),
        operators=(OperatorChange(text, 1, 2, 1, 2),),
    )
    fields = {
        **dict.fromkeys(("test", "device", "precision", "reason", "log", "worst_output"), text),
        "evidence": (text,),
        "cautions": tuple(Caution(kind, text) for kind in (cautions.QUESTIONABLE, cautions.NOTE, cautions.NOISY)),
        "inputs": (text, f"{text}2"),
        "latency_by_shape": {text: Latency(1, 1, 1, 1)},
        "machine": Machine(text, text, text, text, 1, text),
        "source": Source(text, text, text),
        "versions": {text: text},
    }
    return [
        result(text, **fields),
        slower(text + "1", comparison=replace(comparison, accepted=text), **fields),
        result(text + "2", None, status="error", **fields),
        result(text + "3", None, status="skipped", **fields),
    ]


def generated(conversion, throughput, agreement, **fields):
    first, later = Latency(*[0.25] * 4), Latency(*[1 / throughput] * 4)
    return result(
        conversion,
        throughput,
        scenario="generation",
        phases={"prompt": Phase(first, 0.5), "decoding": Phase(later, throughput / 100)},
        time_to_first_token=first,
        time_per_token=later,
        token_agreement=agreement,
        kl_divergence=0.0123,
        output_error=0.2,
        **fields,
    )


def trained(conversion, speedup):
    parts = {"forward": (0.01, 1.5 * speedup), "backward": (0.02, speedup), "optimizer": (0.005, 1.0)}
    phases = {name: Phase(Latency(*[seconds] * 4), own) for name, (seconds, own) in parts.items()}
    return paired(conversion, speedup, test="test_m.py::test_step", scenario="training", phases=phases)


def serving(row, rate, p99, *, searched=False, others=()):
    """The row under arriving requests. `p99` is None beyond capacity, and `others` has further pairs of the two."""
    capacity = row.throughput / row.batch_size

    def run(rate, p99):
        return RateRun(rate, 1000, rate / capacity, p99 and Latency(p99 / 3, p99 / 4, p99 / 2, p99))

    runs = tuple(run(*point) for point in sorted([(rate, p99), *others]))
    return replace(
        row,
        nodeid=row.nodeid if searched else row.nodeid.replace("[", f"[rate{rate}-"),
        status="success" if p99 else "failed",
        latency=run(rate, p99).latency,
        request_rate=rate,
        arrivals=Arrivals(capacity, row.latency, runs, searched, 0.5),
    )
