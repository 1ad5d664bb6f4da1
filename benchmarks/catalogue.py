"""The whole catalogue on a small CNN, with empty caches and then warm: python benchmarks/catalogue.py [FOLDER]

The results files stay in FOLDER, if one is given.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from engine import python_seconds

from pytest_alma.results import results_file

ROOT = Path(__file__).parent.parent
FAMILIES = {"inductor": "COMPILE_INDUCTOR", "AOT inductor": "AOT_INDUCTOR", "TVM": "TVM", "int8 PT2E": "PT2E_INT8"}

with tempfile.TemporaryDirectory() as cache:
    runs = {}
    for state in ("cold", "warm"):
        output = Path(sys.argv[1] if sys.argv[1:] else cache, f"catalogue-{state}.json").absolute()
        arguments = [
            "-m",
            "pytest",
            "tests/backends/test_matrix.py",
            "-m",
            "matrix",
            "-k",
            "cnn",
            f"--alma-output={output}",
        ]
        seconds = python_seconds(*arguments, cwd=ROOT, env={**os.environ, "PYTEST_ALMA_CACHE": cache})
        runs[state] = {result.conversion: result for result in results_file.read(output) if result.throughput}
        print(f"{state}: {len(runs[state])} conversions converted, checked and timed in {seconds:.0f} s", flush=True)

for family, word in {**FAMILIES, "all of these": None}.items():
    names = [name for name in runs["cold"] if any(part in name for part in ([word] if word else FAMILIES.values()))]
    cold, warm = ([run[name].conversion_time for name in names] for run in runs.values())
    ratios = [one / other for one, other in zip(cold, warm, strict=True)]
    print(
        f"{family}: {len(names)} conversions take {sum(cold):.0f} s cold and {sum(warm):.0f} s warm:"
        f" {sum(cold) / sum(warm):.1f} times faster (median {median(ratios):.1f})"
    )
