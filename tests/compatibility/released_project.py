"""A user's project, made of the programs in programs_0_1/.

Those programs are frozen: a change that needs an edit there breaks users' code too. Add new names in new files.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import warm

PROGRAMS = Path(__file__).parent / "programs_0_1"
SAMPLES = Path(__file__).parent.parent / "samples"
RESULTS = SAMPLES / "results-0.1.0.json"
BASELINE = SAMPLES / "baseline-0.1.0.json"
NAMES = SimpleNamespace(**runpy.run_path(str(PROGRAMS / "names_0_1.py")))


class UserProject:
    def __init__(self, root):
        self.root = root
        self.add("names_0_1.py")

    @classmethod
    def with_user_tests(cls, root):
        project = cls(root)
        project.add("user_tests.py", "test_user.py")
        project.add("user_conftest.py", "conftest.py")
        project.add("user_pytest.ini", "pytest.ini")
        project.add("user_package.py")
        package = root / "user_package-1.0.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: user-package\nVersion: 1.0\n")
        (package / "entry_points.txt").write_text(
            "[pytest_alma.steps]\nFROM_FUNCTION = user_package:convert\nFROM_MODULE = user_package\n"
        )
        return project

    def add(self, source, name=None):
        return Path(shutil.copy(PROGRAMS / source, self.root / (name or source)))

    def run(self, *command, status=0, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "GITHUB_STEP_SUMMARY"}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def pytest(self, *arguments, **keywords):
        return self.run(warm.PYTHON, "-m", "pytest", "-p", "alma", *arguments, **keywords)

    def command(self, *arguments, **keywords):
        """`pytest-alma ...`"""
        return self.run(sys.executable, "-m", "pytest_alma", *arguments, **keywords)

    def collect(self, *arguments):
        lines = self.pytest("--collect-only", "-q", *arguments).splitlines()
        return [line.partition("::")[2] for line in lines if "::" in line]

    def json(self, name):
        return json.loads((self.root / name).read_text())

    def junit(self, name):
        return {case.get("name"): case for case in ElementTree.parse(self.root / name).iter("testcase")}


def entries(path):
    """The entries of a results file or a baseline, by item name."""
    return {entry["nodeid"].partition("::")[2]: entry for entry in json.loads(path.read_text())["results"]}


def properties(case):
    return {one.get("name"): one.get("value") for one in case.iter("property")}


def only_keys_of(old, new):
    """`new` without the keys that `old` lacks, at every depth, since later releases may add fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_keys_of(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [only_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


def missing_keys(entry, names=NAMES.RESULT_FIELDS):
    """The released keys that an entry lacks, at every depth."""
    missing = [name for name in names if name not in entry]
    for name in NAMES.MEMBERS.keys() & set(names):
        value = entry.get(name) or []
        for member in value if isinstance(value, list) else [value]:
            missing += [f"{name}.{key}" for key in missing_keys(member, NAMES.MEMBERS[name])]
    return missing
