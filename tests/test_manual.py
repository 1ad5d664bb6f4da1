"""The manual agrees with the code, and the code in its pages runs. CONTRIBUTING.md says how a page is read."""

import ast
import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import warm

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
FRONT = [ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
# These compile for a long time, or start several ranks. Collecting them still checks their names and settings.
COSTLY = "COMPILE_ or AOT_ or LLAMA_CPP or ONNX_GENAI or OPENVINO or ranks2"


class Block(NamedTuple):
    language: str
    title: str
    code: str


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page):
    found = re.findall(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', read(page), re.DOTALL | re.MULTILINE)
    return [Block(*parts) for parts in found]


def files(page):
    """A guide's Python, by file name. A block without a title continues the file before it."""
    found, name = {}, None
    for block in blocks(page):
        if block.language == "python":
            name = block.title or name
            assert name, f'the first Python block of {page.name} needs a name, as in title="test_job.py"'
            found[name] = f"{found.get(name, '')}{block.code}\n\n"
    return found


def test_the_generated_tables_are_current():
    script = runpy.run_path(str(DOCS / "generate.py"))
    for page in script["PAGES"]:
        assert script["render"](page) == read(page), "run python docs/generate.py"


def test_every_flag_that_a_page_names_exists(pytestconfig):
    pages = [*FRONT, *DOCS.rglob("*.md")]
    named = {(page.name, flag) for page in pages for flag in re.findall(r"--(alma-[a-z0-9-]*\w)", read(page))}
    assert named
    assert [entry for entry in named if not hasattr(pytestconfig.option, entry[1].replace("-", "_"))] == []


def test_every_message_on_the_page_of_failures_is_in_the_source():
    strings = "\0".join(
        node.value
        for path in ROOT.glob("pytest_alma/**/*.py")
        for node in ast.walk(ast.parse(read(path)))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    messages = re.findall(r"^### `(.+)`$", read(DOCS / "failures.md"), re.MULTILINE)
    assert len(messages) == read(DOCS / "failures.md").count("\n### ")
    assert [part for message in messages for part in message.split("...") if part.strip() not in strings] == []


def test_pages_that_are_named_outside_the_manual_exist():
    """The strict build checks the links within it."""
    sources = [*FRONT, ROOT / "CHANGELOG.md", ROOT / "dev", ROOT / "Dockerfile", *ROOT.glob("docker/*")]
    sources += [path for folder in ("pytest_alma", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    for source in sources:
        for page, anchor in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", read(source)):
            assert (ROOT / page).is_file(), f"{source} names {page}"
            headings = re.findall(r"^#+ (.+)", read(ROOT / page).lower(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
            assert anchor in {"", *anchors}, f"{source} names {page}#{anchor}"


def test_the_architecture_names_every_folder_and_only_files_that_exist():
    package, named = ROOT / "pytest_alma", set(re.findall(r"`(\w+/[\w/.]*)`", read(DOCS / "architecture.md")))
    assert [path for path in named if not ((package / path).exists() or (ROOT / path).exists())] == []
    assert {f"{file.parent.name}/" for file in package.glob("*/__init__.py")} - named == set()


def test_the_readme_lists_every_guide():
    assert [page.name for page in GUIDES if f"(docs/guides/{page.name})" not in read(ROOT / "README.md")] == []


@pytest.fixture
def shell(tmp_path):
    """Run a command in an empty folder, with brief timing."""
    programs = {"python": [warm.PYTHON], "pytest": [warm.PYTHON, "-m", "pytest"]}
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-p alma --alma-device=cpu --alma-threads=1 --alma-max-time=0.1",
        "GIT_CONFIG_GLOBAL": os.devnull,
        **{f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")},
    }

    def run(command):
        program, *arguments = shlex.split(command)
        options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([*programs.get(program, [program]), *arguments], text=True, timeout=600, **options)
        print(f"$ {command}\n{done.stdout}")
        return done

    return run


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(tmp_path, shell):
    steps, statuses = blocks(DOCS / "tutorial.md"), []
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if step.language == "python":
            (tmp_path / step.title).write_text(step.code)
        elif step.language == "sh" and not step.code.startswith("pip install"):
            shown = following.code if following and following.language == "text" else ""
            *before, done = map(shell, step.code.splitlines())
            assert not any(earlier.returncode for earlier in before)
            assert done.returncode == (" failed" in shown)
            # Timings differ from run to run. Counts, shapes and the starts of messages do not.
            for words in re.findall(r"\d+ (?:passed|failed)|torch\.Size.*|^the saved [a-z ]+|\w+: slower", shown, re.M):
                assert words in done.stdout
            statuses.append(done.returncode)
    assert statuses[-1] == 1, "the tutorial ends with a red gate"


@pytest.mark.slow
def test_the_code_of_the_guides_runs(tmp_path, shell):
    for page in GUIDES:
        for name, code in files(page).items():
            assert name == "conftest.py" or not (tmp_path / name).exists(), f"two guides have a {name}"
            with (tmp_path / name).open("a") as file:
                file.write(code)
    tests = sorted(path.name for path in tmp_path.glob("test_*.py"))
    scripts = sorted({path.name for path in tmp_path.glob("*.py")} - {*tests, "conftest.py"})
    # They run last in the same process, since importing torch takes longer than any of them.
    (tmp_path / "scripts.py").write_text(
        "import runpy, pytest\n"
        f"@pytest.mark.parametrize('path', {scripts})\n"
        "def test_script(path): runpy.run_path(path, run_name='__main__')\n"
    )
    options = "-rA --show-capture=no --durations=10 --alma-strict --alma-save=models --alma-search-time=3"
    options += f" -k 'not ({COSTLY})'"
    done = shell(f"pytest {options} {' '.join(tests)} scripts.py")
    assert done.returncode == 0
    written = {(name, test) for name in tests for test in re.findall(r"^def (test_\w+)", read(tmp_path / name), re.M)}
    assert written - set(re.findall(r"^PASSED (\S+)::(\w+)", done.stdout, re.MULTILINE)) == set()
