"""The commands of action.yml and examples/ci, in clones made the way the services make them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from report_samples import result, slower

from pytest_alma.reports import markdown
from pytest_alma.reports.contents import Contents

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WORKFLOW = (ROOT / "examples/ci/github-actions.yml").read_text()
GITHUB = yaml.safe_load(WORKFLOW)["jobs"]
GITLAB = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step["name"]: step for step in ACTION["runs"]["steps"]}
CHECKOUT, *_, USE = GITHUB["gate"]["steps"]
BOT = "github-actions[bot]"
NET = "import torch\n\nNET = torch.nn.Sequential(*[torch.nn.Linear(128, 128) for _ in range({layers})])\n"
TEST = "import torch\nfrom net import NET\n\ndef {name}(alma):\n    alma(NET, torch.ones(32, 128))\n"
# For the tests that are about what pytest is given.
PYTEST = """
import json, os, pathlib, sys

pathlib.Path(os.environ["RUNNER_TEMP"], "arguments.json").write_text(json.dumps(sys.argv[1:]))
sys.exit(4)
"""
# The three requests to GitHub's API that the action may make, served from a file.
GH = """
import argparse, json, os, pathlib, re, sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["api"])
parser.add_argument("path")
parser.add_argument("--method", default="GET")
parser.add_argument("--field")
parser.add_argument("--paginate", action="store_true")
parser.add_argument("--silent", action="store_true")
given = parser.parse_args()
request = f"{given.method} {given.path}"
host = os.environ.get("GH_HOST", "github.com")
assert f"https://{host}" == os.environ["GITHUB_SERVER_URL"]
if os.environ["GH_TOKEN" if host == "github.com" else "GH_ENTERPRISE_TOKEN"] != "can-write" and given.method != "GET":
    sys.exit("HTTP 403")
store = pathlib.Path(os.environ["RUNNER_TEMP"], "github.json")
comments = json.loads(store.read_text())
body = given.field and pathlib.Path(given.field.removeprefix("body=@")).read_text().strip()
if request == "GET repos/us/project/issues/7/comments?per_page=100":
    for start in range(0, len(comments) + 1 if given.paginate else 1, 100):
        print(json.dumps(comments[start : start + 100]), end="")
elif request == "POST repos/us/project/issues/7/comments":
    comments.append({"id": 5_000_000_000 + len(comments), "user": {"login": "github-actions[bot]"}, "body": body})
else:
    number = int(re.fullmatch(r"PATCH repos/us/project/issues/comments/(\\d+)", request)[1])
    next(comment for comment in comments if comment["id"] == number)["body"] = body
store.write_text(json.dumps(comments))
"""


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


@pytest.fixture
def server(tmp_path):
    """Pull request 1 makes the model ten times as deep and renames its test. 2 also accepts that, and 3 is docs."""
    (folder := tmp_path / "server").mkdir()

    def commit(name, text, message="a change"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        git(folder, "add", name)
        git(folder, "commit", "-qm", message)

    git(folder, "init", "-qb", "main")
    commit("pytest.ini", "[pytest]\nalma_max_time = 0.2\nalma_threads = 1\nalma_device = cpu\n")
    commit("net.py", NET.format(layers=2))
    commit("test_net.py", TEST.format(name="test_net"))
    git(folder, "switch", "-qc", "deeper")
    commit("net.py", NET.format(layers=20))
    git(folder, "switch", "-qc", "change")
    commit("test_net.py", TEST.format(name="test_deep"))
    git(folder, "switch", "-qc", "accepted")
    commit("NEWS", "deeper", "Go deeper\n\nAlma-Accept: *test_deep*")
    commit("NEWS", "much deeper")
    git(folder, "switch", "-qc", "docs", "main")
    commit("docs/conf.py", "")
    commit("sub/README.md", "")
    git(folder, "switch", "-q", "main")
    commit("LICENSE", "moved on")
    for number, branch in enumerate(["change", "accepted", "docs"], start=1):
        git(folder, "switch", "-q", "--detach", "main")
        git(folder, "merge", "-q", "--no-edit", branch)
        git(folder, "update-ref", f"refs/pull/{number}/merge", "HEAD")
    git(folder, "switch", "-q", "main")
    commit("setup.py", "# moved on again")
    return folder


def check_out(server, ref, depth):
    """Both services fetch into an empty repository, and detach. A depth of 0 gets every branch too."""
    (clone := server.with_name("clone")).mkdir(exist_ok=True)
    git(clone, "init", "-q")
    git(clone, "config", "remote.origin.url", server.as_uri())
    more = [f"--depth={depth}"] if depth else ["+refs/heads/*:refs/remotes/origin/*"]
    git(clone, "fetch", "-q", "--no-tags", "origin", ref, *more)
    git(clone, "checkout", "-q", "--force", "--detach", git(server, "rev-parse", ref))
    return clone


def shell(clone, lines, **variables):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("CI_", "GITHUB_", "ALMA_"))
    }
    environment["PATH"] = os.pathsep.join(
        [str(clone.with_name("bin")), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    command = ["bash", "-eo", "pipefail", "-c", "\n".join(lines)]
    return subprocess.run(command, cwd=clone, env={**environment, **variables}, timeout=600).returncode


def github_commands(job):
    return [step["run"] for step in GITHUB[job]["steps"] if "run" in step and step["name"] != "Install"]


class Runner:
    """Runs the action's steps as the recipe uses them, for pull request 7 of us/project."""

    def __init__(self, folder):
        self.folder, self.clone, self.out = folder, folder / "clone", folder / "alma"
        self.clone.mkdir()
        self.stand_in("gh", GH)
        self.store([])

    def stand_in(self, name, code):
        (program := self.folder / "bin" / name).parent.mkdir(exist_ok=True)
        program.write_text(f"#!{sys.executable}{code}")
        program.chmod(0o755)

    def store(self, comments):
        (self.folder / "github.json").write_text(json.dumps(comments))

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def step(self, name, inputs=(), *, labels=(), head="us/project", token="can-write", leg=0, **variables):
        inputs = {key: one["default"] for key, one in ACTION["inputs"].items()} | USE["with"] | dict(inputs)
        values = {f"inputs.{key}": value for key, value in inputs.items()}
        matrix = json.dumps({"python": "3.11", "shard": leg} if leg else None)
        values |= {"github.token": token, "strategy.job-index": str(leg), "toJSON(matrix)": matrix}
        event = {"number": 7, "labels": [{"name": label} for label in labels], "head": {"repo": {"full_name": head}}}
        (self.folder / "event.json").write_text(json.dumps({"pull_request": event}))
        environment = {
            "RUNNER_TEMP": str(self.folder),
            "GITHUB_EVENT_PATH": str(self.folder / "event.json"),
            "GITHUB_STEP_SUMMARY": str(self.folder / "summary"),
            "GITHUB_EVENT_NAME": "pull_request",
            "GITHUB_BASE_REF": "main",
            "GITHUB_SERVER_URL": "https://github.com",
            "GITHUB_REPOSITORY": "us/project",
            "GITHUB_WORKFLOW": "benchmarks",
            "GITHUB_JOB": "gate",
            **{key: values[expression.strip("${} ")] for key, expression in STEPS[name]["env"].items()},
        }
        return shell(self.clone, [STEPS[name]["run"]], **environment | variables)

    def comment(self, results, **options):
        self.out.mkdir(exist_ok=True)
        (self.out / "comment.md").write_text(markdown.render(Contents(results)))
        assert self.step("Comment", **options) == 0

    @property
    def comments(self):
        return [comment["body"] for comment in self.read("github.json")]


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def pull(server, number):
    return check_out(server, f"refs/pull/{number}/merge", CHECKOUT["with"]["fetch-depth"])


def assert_slower(folder):
    (entry,) = json.loads((folder / "results.json").read_text())["results"]
    assert entry["verdict"] == "slower"
    assert "aten::addmm" in (folder / "comment.md").read_text()
    assert "aten::addmm" in (folder / "report.html").read_text()


def test_github_fails_a_slower_pull_request_that_renames_its_test(server, runner):
    pull(server, 1)
    assert runner.step("Gate", labels=["alma-accepted"]) == 1
    assert_slower(runner.out)
    assert runner.step("Comment") == 0
    (comment,) = runner.comments
    assert comment.startswith("## pytest-alma: 1 slower; a change in model_size")
    assert (runner.folder / "summary").read_text().count("**slower**") == 1
    assert "not an ancestor" not in comment


def test_gitlab_finds_an_acceptance_in_an_earlier_commit(server):
    clone = check_out(server, "accepted", int(GITLAB["gate"]["variables"]["GIT_DEPTH"]))
    base = git(server, "merge-base", "main", "accepted")
    assert shell(clone, GITLAB["gate"]["script"], CI_MERGE_REQUEST_DIFF_BASE_SHA=base) == 0
    assert shell(clone, GITLAB["gate"]["after_script"]) == 0
    assert_slower(clone / "alma")
    assert (clone / "alma/comment.md").read_text().startswith("## pytest-alma: 1 accepted; a change in model_size")
    junit = (clone / GITLAB["gate"]["artifacts"]["reports"]["junit"]).read_text()
    assert 'name="alma_verdict" value="slower"' in junit
    assert 'name="alma_accepted" value="Alma-Accept: *test_deep* in commit' in junit


@pytest.mark.parametrize("labels", [[], ["bug", "alma-accept"], ["not-alma-accept"]])
def test_the_label_accepts_and_arguments_stay_text(server, runner, labels):
    runner.stand_in("pytest", PYTEST)
    clone, odd = pull(server, 1), "-k=a or $(touch ran) `touch ran` *"
    assert runner.step("Gate", {"args": f"tests/a b.py\n\n{odd}\n"}, labels=labels) == 4
    given, accepts = runner.read("arguments.json"), "alma-accept" in labels
    assert {"--alma-against=origin/main...", "tests/a b.py", odd} <= set(given)
    assert "" not in given
    assert not [one for one in given if one.startswith(("--alma-share", "--alma-against-build", "--alma-measure"))]
    assert not (clone / "ran").exists()
    assert ("--alma-accept=*" in given) == accepts
    assert runner.step("Comment") == 0
    (comment,) = runner.comments
    assert comment.startswith("## pytest-alma: the run ended without a report")
    assert ("\n\nThe label `alma-accept` accepts every item.\n\n" in comment) == accepts

    variables = {"CI_MERGE_REQUEST_LABELS": ",".join(labels), "CI_MERGE_REQUEST_DIFF_BASE_SHA": "HEAD^1"}
    assert shell(clone, GITLAB["gate"]["script"], RUNNER_TEMP=str(runner.folder), **variables) == 4
    assert ("--alma-accept=*" in runner.read("arguments.json")) == accepts


def test_the_inputs_for_building_sharing_and_timing_become_flags(server, runner):
    runner.stand_in("pytest", PYTEST)
    clone, build = pull(server, 1), "make -j2 && $(touch ran)\nmake install"
    assert runner.step("Gate", {"build": build, "share": "data/*\n\nmy models\n", "measure-all": "true"}) == 4
    flags = {f"--alma-against-build={build}", "--alma-share=data/*", "--alma-share=my models", "--alma-measure-all"}
    assert flags <= set(runner.read("arguments.json"))
    assert not (clone / "ran").exists()


def test_on_an_enterprise_server_the_comment_goes_there_and_no_upload_decides_the_check(runner):
    runner.comment([slower()], GITHUB_SERVER_URL="https://git.example.com")
    assert len(runner.comments) == 1
    assert [step["continue-on-error"] for step in STEPS.values() if "uses" in step] == [True]


def test_a_change_to_the_docs_passes_unmeasured_and_only_replaces_a_comment(server, runner):
    runner.stand_in("pytest", PYTEST)
    clone = pull(server, 3)
    assert runner.step("Gate", {"ignore": "docs/"}) == runner.step("Gate", {"ignore": ""}) == 4
    assert runner.step("Gate", {"against": "no-such-ref"}) == 4
    assert shell(clone, GITLAB["gate"]["script"], CI_MERGE_REQUEST_TARGET_BRANCH_SHA="HEAD^1") == 0
    assert runner.step("Gate") == runner.step("Comment") == 0
    assert runner.comments == []
    shutil.rmtree(runner.out)
    runner.comment([slower()])
    assert runner.step("Gate") == runner.step("Comment") == 0
    (comment,) = runner.comments
    assert comment.startswith("## pytest-alma: only ignored files changed")


@pytest.mark.parametrize(
    ("depth", "variables", "advice"),
    [
        (2, {}, "fetch-depth: 0"),
        (0, {"GITHUB_BASE_REF": ""}, "the input 'against'"),
        (0, {"GITHUB_EVENT_NAME": "pull_request_target"}, "Run this on pull_request"),
    ],
)
def test_the_action_refuses_what_it_cannot_compare(server, runner, capfd, depth, variables, advice):
    check_out(server, "refs/pull/3/merge", depth)
    assert runner.step("Gate", **variables) == 2
    assert advice in capfd.readouterr().out


def test_each_job_updates_its_own_comment_on_any_page_and_no_other(runner):
    runner.comment([slower()])
    (ours,) = runner.read("github.json")
    copied = {**ours, "id": 1, "user": {"login": "someone"}}
    foreign = [{"id": 2 + number, "user": {"login": BOT}, "body": "Coverage: 90%"} for number in range(120)]
    runner.store([*foreign[:110], ours, *foreign[110:], copied])
    before = runner.comments
    for job in ({"leg": 1}, {"GITHUB_JOB": "gpu"}, {"GITHUB_WORKFLOW": "a --> b"}):
        runner.comment([slower()], **job)
    runner.comment([result()])
    after = runner.comments
    assert [index for index, body in enumerate(before) if after[index] != body] == [110]
    assert after[110].startswith("## pytest-alma: 1 passed")
    assert "`gate`" in after[110]
    assert "`gate (3.11, 1)`" in after[len(before)]
    assert [body.count("-->") for body in after[len(before) :]] == [2, 2, 2]


@pytest.mark.parametrize(("options", "said"), [({"head": "them/fork"}, "::notice::"), ({"token": "ro"}, "::warning::")])
def test_a_comment_that_cannot_be_posted_says_so_and_fails_nothing(runner, capfd, options, said):
    runner.comment([slower()], **options)
    assert said in capfd.readouterr().out
    assert runner.comments == []


def test_no_expression_is_written_into_a_script():
    steps = [*STEPS.values(), *(step for job in GITHUB.values() for step in job["steps"])]
    assert [step["run"] for step in steps if "${{" in step.get("run", "")] == []


def action_as_workflow():
    """actionlint reads the steps of workflows only."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "strategy": {"matrix": {"n": [1]}}, "steps": list(STEPS.values())}
    return yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}, width=10_000)


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("recipe", "", "", None),
        ("recipe", "ignore: |", "ignored: |", 'input "ignored" is not defined'),
        ("recipe", "unlabeled]", "unlabelled]", "invalid activity type"),
        ("recipe", "$GITHUB_SHA", "${{ github.head_ref }}", "potentially untrusted"),
        ("action", "", "", None),
        ("action", "inputs.args", "inputs.arguments", 'property "arguments" is not defined'),
        ("action", "${others[@]}", "$others", "SC2128"),
    ],
)
def test_actionlint_passes_the_files_and_fails_a_mistake_in_them(tmp_path, name, old, new, complaint):
    assert all(map(shutil.which, ["actionlint", "shellcheck"])), "this needs actionlint and shellcheck: see .ci/run"
    # As a local action, its inputs are checked too.
    text = WORKFLOW.replace(USE["uses"], "./") if name == "recipe" else action_as_workflow()
    git(tmp_path, "init", "-q")
    shutil.copy(ROOT / "action.yml", tmp_path)
    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".github/workflows/checked.yml").write_text(text.replace(old, new))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == (1 if complaint else 0), done.stdout + done.stderr
    assert (complaint or "") in done.stdout


def test_two_nights_make_a_trend(server):
    nights = [
        ("main", "GITHUB_SHA", github_commands("nightly")),
        ("deeper", "CI_COMMIT_SHA", GITLAB["nightly"]["script"] + GITLAB["nightly"]["after_script"]),
    ]
    for branch, variable, commands in nights:
        clone = check_out(server, branch, 1)
        variables = {variable: git(clone, "rev-parse", "HEAD"), "PYTEST_ADDOPTS": "--alma-select=EAGER"}
        assert shell(clone, commands, **variables) == 0
    assert '"trends":[{"id":"test_net.py::test_net[EAGER]"' in (clone / "alma/report.html").read_text()
