"""How often the merge gate is wrong and what it costs, in real pytest runs, idle and beside a bursty load.

Each run is appended to --records when it ends, and the table covers the whole file, so invocations add up.
The counts are per condition. The defaults take hours: --minutes sets a limit, and --minutes=0 only prints.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import gate_project
import gate_routes
import gate_table
import generation_gate
from load import bursty_load

from pytest_alma.system import machine

# Each kind of run: its flag, its default count, its gate and its commits.
KINDS = [
    ("touched", 3, "touched", ["2 of 20"]),
    ("routes", 1, "routes", ["planted"]),
    ("generation", 1, "generation", ["decoding"]),
    ("earlier", 3, "earlier", ["unchanged", "10%"]),
    ("unchanged", 10, "against", ["unchanged"]),
    ("gate-on", 15, "gate-on", ["unchanged"]),
    ("drop6", 5, "against", ["6%"]),
    ("drop10", 5, "against", ["10%"]),
    ("metric", 3, "against", ["metric"]),
    ("stalls", 3, "against", ["stalls"]),
    ("bisect", 10, "bisect", ["10%"]),
    ("baseline", 10, "baseline", ["unchanged"]),
    ("threefold", 3, "baseline", ["threefold"]),
    ("pytest-benchmark", 5, "pytest-benchmark", ["unchanged", "10%"]),
]
IDLE_ONLY = ("touched", "routes", "generation")
# The release whose gate this one is held against.
EARLIER = "94e0ab9"
HISTORY = 32
TIMED = ("--alma-against=HEAD~1", "--alma-measure-all")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, count, gate, commits in KINDS:
        text = f"runs with the gate '{gate}' at: {', '.join(commits)} (default: {count})".replace("%", "%%")
        parser.add_argument(f"--{name}", type=int, metavar="N", dest=name, help=text)
    parser.add_argument("--only", action="store_true", help="run only the kinds whose count is given")
    parser.add_argument("--conditions", nargs="+", choices=gate_table.CONDITIONS, default=gate_table.CONDITIONS)
    parser.add_argument("--records", type=Path, default=Path("gate-runs.jsonl"))
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after this long")
    parser.add_argument("--replays", type=int, default=5000)
    parser.add_argument("--suite", choices=["scored", "eager", "tiny", "backends"], default="scored")
    parser.add_argument("--new-tokens", type=int, default=24, help="of the generation item")
    parser.add_argument("--prompt-tokens", type=int, default=32, help="of the generation item")
    parser.add_argument("--extra-work", type=float, default=0.25, help="the share that its change adds to decoding")
    parser.add_argument("--threads", type=int, default=machine.allowed_cpus())
    parser.add_argument("-k", dest="keyword", default="", help="only these items")
    return parser.parse_args()


def schedule(arguments):
    """One of each kind after another, so that a run that is cut short still fills every row."""
    counts = {name: vars(arguments)[name] for name, *_ in KINDS}
    counts = {name: count * (not arguments.only) if counts[name] is None else counts[name] for name, count, *_ in KINDS}
    for turn in range(max(counts.values())):
        for name, _, gate, commits in KINDS:
            for condition in arguments.conditions if turn < counts[name] else ():
                yield from ((condition, gate, one) for one in commits if condition == "idle" or gate not in IDLE_ONLY)


class Bench:
    """A stored reference is drawn from the earlier ones of this invocation, so its age and its load vary."""

    def __init__(self, folder, arguments):
        self._folder, self._project, self._arguments = folder, folder / "project", arguments
        self._baselines, self._saved = [], []
        gate_project.create(self._project)

    def run(self, gate, commit):
        if gate in IDLE_ONLY:
            with tempfile.TemporaryDirectory() as folder:
                return getattr(self, f"_{gate}")(Path(folder))
        if gate == "earlier":
            return self._alma(commit, "--alma-against=HEAD~1", PYTHONPATH=str(self._earlier))
        if gate == "gate-on":
            return self._alma(commit, *TIMED, "--alma-gate-on=peak_memory=0.1,p99=0.1")
        if gate == "against":
            return self._alma(commit, *TIMED, *["--alma-max-regression=0.03"] * (commit == "6%"))
        if gate == "bisect":
            return self._bisect()
        if gate == "baseline":
            if not self._baselines:
                self._store_baseline()
            return self._alma(commit, f"--alma-baseline={random.choice(self._baselines)}")
        if not self._saved:
            self._saved.append(self._pytest_benchmark("main")[1])
        return self._compare_with_pytest_benchmark(commit, random.choice(self._saved))

    @cached_property
    def _earlier(self):
        archive = self._folder / "earlier.zip"
        gate_project.git(Path(__file__).parents[1], "archive", f"--output={archive}", EARLIER, "pytest_alma")
        shutil.unpack_archive(archive, self._folder / "earlier")
        return self._folder / "earlier"

    def _touched(self, folder):
        project, output = folder / "project", folder / "results.json"
        gate_project.create_wide(project)
        words = ["pytest", "-p", "alma", f"--alma-threads={self._arguments.threads}", f"--alma-output={output}"]
        self._python(*words, "--collect-only", folder=project)  # so that neither run is the first to read the files
        _, ungated = self._python(*words, folder=project)
        done, seconds = self._python(*words, "--alma-against=HEAD~1", folder=project)
        items = list(map(_item, json.loads(output.read_text())["results"]))
        return {"failed": bool(done.returncode), "seconds": seconds, "ungated": ungated, "items": items}

    def _routes(self, folder):
        start, results = time.monotonic(), gate_routes.gated(folder / "local", gate_routes.LOCAL, gate_routes.CONTROLS)
        for name, route in gate_routes.GLOBAL.items():
            results |= gate_routes.gated(folder / name, {name: route}, {})
        items = [_item(result) | {"planted": name not in gate_routes.CONTROLS} for name, result in results.items()]
        for item in items:
            print(f"  {item['id']}: {item['verdict']}, {item['timed_because'] or 'identical'}", file=sys.stderr)
        failed = any(item["planted"] and item["identical"] for item in items)
        return {"failed": failed, "seconds": round(time.monotonic() - start, 1), "items": items}

    def _generation(self, _):
        given = self._arguments
        size = {"tokens": given.new_tokens, "prompt": given.prompt_tokens, "extra": given.extra_work}
        run = partial(generation_gate.gated, "decoding", **size, threads=given.threads)
        (seconds, result), (before, earlier) = run(), run(PYTHONPATH=str(self._earlier))
        failed, items = result["status"] == "failed", [_item(result), _item(earlier)]
        return {"failed": failed, "seconds": seconds, "earlier": before, **size, "items": items}

    def _bisect(self):
        """Over a new history, with one step at a random commit."""
        gate_project.git(self._project, "switch", "--detach", "main")
        step, (before, after) = random.randrange(HISTORY), gate_project.PASSES["10%"]
        history = [
            gate_project.commit(self._project, f"commit {n}", after if n >= step else before) for n in range(HISTORY)
        ]
        item = random.choice(["mlp-32", "cnn-4", "encoder-2"])
        words = ["-p", "alma", "test_eager.py", "-k", item, f"--alma-threads={self._arguments.threads}"]
        done, seconds = self._python("pytest_alma", "bisect", "main", "--", *words)
        return {"right": (done.stdout.splitlines() or [""])[-1].startswith(history[step]), "seconds": seconds}

    def _store_baseline(self):
        """An ordinary, ungated run. Its results file serves as a baseline later."""
        self._alma("unchanged")
        self._baselines.append((self._folder / "results.json").rename(self._folder / f"{len(self._baselines)}.json"))

    def _alma(self, commit, *flags, **variables):
        arguments, output = self._arguments, self._folder / "results.json"
        file = f"test_{'stalls' if commit == 'stalls' else arguments.suite}.py"
        settings = [f"--alma-threads={arguments.threads}", f"--alma-output={output}"]
        run = self._pytest(commit, output, "-p", "alma", file, *settings, *flags, **variables)
        results = json.loads(output.read_text())["results"]
        if broken := [result for result in results if not (result["comparison"] or {}).get("interval") and flags]:
            sys.exit(f"{broken[0]['nodeid']} was not compared: {broken[0]['reason'] or broken[0]['comparison']}")
        return run | {"items": [_item(result) for result in results]}

    def _compare_with_pytest_benchmark(self, commit, saved):
        # The median is its steadiest statistic. The record's verdicts repeat the rule of its gate.
        flags = [f"--benchmark-compare={saved}", f"--benchmark-compare-fail=median:{gate_table.LIMIT:.0%}"]
        run, output = self._pytest_benchmark(commit, *flags)
        before, after = _medians(saved), _medians(output)
        slower = {name: after[name] > before[name] * (1 + gate_table.LIMIT) for name in after}
        if commit == "unchanged":
            self._saved.append(output)
        return run | {"items": [{"id": name, "verdict": "slower" if slower[name] else "unchanged"} for name in after]}

    def _pytest_benchmark(self, commit, *flags):
        output = self._folder / f"saved-{time.monotonic_ns()}.json"
        own = ["-p", "benchmark", "test_pytest_benchmark.py", f"--benchmark-json={output}"]
        storage, threads = f"--benchmark-storage={self._folder}", str(self._arguments.threads)
        return self._pytest(commit, output, *own, storage, *flags, OMP_NUM_THREADS=threads), output

    def _pytest(self, commit, output, *flags, **variables):
        gate_project.git(self._project, "switch", commit)
        output.unlink(missing_ok=True)
        done, seconds = self._python("pytest", "-k", self._arguments.keyword, *flags, **variables)
        if done.returncode not in (0, 1) or not output.exists():
            sys.exit(done.stdout + done.stderr)
        return {"failed": bool(done.returncode), "seconds": seconds}

    def _python(self, *words, folder=None, **variables):
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        start = time.monotonic()
        command = [sys.executable, "-m", *words]
        done = subprocess.run(command, cwd=folder or self._project, env=environment, capture_output=True, text=True)
        return done, round(time.monotonic() - start, 1)


def _item(result):
    comparison = result["comparison"] or {}
    return {
        "id": result["nodeid"],
        "model": result["nodeid"].partition("[")[2].partition("-")[0] + " " + result["conversion"],
        "verdict": result["verdict"],
        "throughput": result["throughput"],
        "machine_speed": result["machine_speed"],
        **{
            name: comparison.get(name)
            for name in ("change", "pairs", "reason", "figures", "identical", "timed_because")
        },
    }


def _medians(path):
    return {entry["name"]: entry["stats"]["median"] for entry in json.loads(path.read_text())["benchmarks"]}


def main():
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    subset = f", only {arguments.keyword}" * bool(arguments.keyword)
    setup = f"{machine.cpu_name()}, {arguments.threads} threads, the suite {arguments.suite}{subset}"
    with tempfile.TemporaryDirectory() as folder, arguments.records.open("a") as records:
        bench = Bench(Path(folder), arguments)
        for condition, gate, commit in schedule(arguments):
            if time.monotonic() >= deadline:
                break
            with bursty_load() if condition == "load" else nullcontext():
                run = bench.run(gate, commit)
            labels = {"condition": condition, "gate": gate, "commit": commit}
            print(json.dumps({"setup": setup, **labels, **run}), file=records, flush=True)
            status = run.get("right") if gate == "bisect" else "failed" if run["failed"] else "passed"
            print(f"{condition}, gate {gate}, {commit}: {status} in {run['seconds']} s", file=sys.stderr)
    print(gate_table.render(list(map(json.loads, arguments.records.read_text().splitlines())), arguments.replays))


if __name__ == "__main__":
    main()
