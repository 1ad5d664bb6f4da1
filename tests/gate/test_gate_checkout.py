"""The ref's files, and where each side's modules came from."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from gate_helpers import Project

from pytest_alma.errors import UsageError
from pytest_alma.gate.checkout import creating, untracked
from pytest_alma.gate.checkout import creating as building
from pytest_alma.gate.checkout.provenance import Provenance
from pytest_alma.gate.checkout.repository import Repository
from pytest_alma.gate.checkout.untracked import Record


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "a repository")
    made.commit(
        {
            "src/shop/__init__.py": "SIDE = 'ref'\n",
            "pyproject.toml": '[project]\nname = "Web.Shop"\n',
            "examples/datasets/__init__.py": "EXAMPLE = 1\n",
            ".gitattributes": "src export-ignore\n",
            ".gitignore": "cache/\n_version.py\n*.so\n",
        }
    )
    made.write({"src/shop/__init__.py": "SIDE = 'candidate'\n"})
    return made


def check_out(project, ref="HEAD", **options):
    repository, folder = Repository.around(project.root), Path(tempfile.mkdtemp(dir=project.root.parent))
    return creating.create(repository, repository.commit(ref), folder, **options)


def test_it_has_the_refs_code_and_the_untracked_data(project):
    data = {"weights.pt": "w", "cache/deep/b.bin": "b", "src/shop/_version.py": "v"}
    project.write({**data, "src/shop/fresh.py": "", "conftest.py": "", "staged.txt": ""})
    project.git("add", "staged.txt")
    before = project.state()
    tree = check_out(project).checkout
    assert "ref" in (tree / "src/shop/__init__.py").read_text()
    assert {name: (tree / name).read_text() for name in data} == data
    assert not any((tree / name).exists() for name in ("src/shop/fresh.py", "conftest.py", "staged.txt"))
    (tree / "cache/deep/b.bin").write_text("written by the ref's tests")
    assert (project.root / "cache/deep/b.bin").read_text() == "b"
    assert project.state() == before


class TestTheLimit:
    @pytest.fixture(autouse=True)
    def small_limits(self, monkeypatch):
        monkeypatch.setattr(untracked, "MOST_BYTES", 100)
        monkeypatch.setattr(untracked, "MOST_FILES", 10)

    def test_what_is_beyond_it_is_left_out_whole_and_named(self, project):
        shards = {f"shards/{number}.bin": "x" * 40 for number in range(3)}
        images = {f"images/{number}.png": "" for number in range(11)}
        project.write({**shards, **images, "models/best.pt": "x" * 101, "models/config.json": "{}", "z.txt": "z"})
        redirect = check_out(project)
        record, tree = Record.of(redirect), redirect.checkout
        assert record.left_out == dict.fromkeys(("shards", "images", "models/best.pt"), "too large")
        assert not any(os.path.lexists(tree / name) for name in record.left_out)
        assert [(tree / name).read_text() for name in ("models/config.json", "z.txt")] == ["{}", "z"]
        assert "--alma-share=models/best.pt" in record.advice_on("No such file or directory: 'models/best.pt'")
        assert "--alma-share=images" in record.advice_on("No such file or directory: '/tmp/x/images/3.png'")
        assert record.advice_on("No such file or directory: 'my_images.txt'") is None
        assert record.advice_on("the test fails: too few images") is None

    def test_environments_and_caches_do_not_use_it_up(self, project, monkeypatch):
        monkeypatch.setenv("HF_HOME", str(project.root / "hub"))
        folders = (".venv", "node_modules", "hub", ".cache", "tagged", "data/.cache")
        project.write({f"{folder}/a": "x" * 60 for folder in folders})
        project.write({".venv/pyvenv.cfg": "", "tagged/CACHEDIR.TAG": "", "data/rows": "x" * 90})
        tree = check_out(project).checkout
        assert (tree / "data/rows").exists()
        assert not any(os.path.lexists(tree / folder) for folder in folders)

    @pytest.mark.parametrize("glob", ["data", "data/", "data/*", "data/**", "data/big", "*.pt", "**/big/*.pt"])
    def test_what_is_shared_is_used_in_place(self, project, glob):
        project.write({"data/big/w.pt": "x" * 101, **{f"data/{number}": "" for number in range(11)}, "notes": ""})
        tree = check_out(project, share=[glob]).checkout
        assert (tree / "data/big/w.pt").samefile(project.root / "data/big/w.pt")
        assert not (tree / "notes").samefile(project.root / "notes")


def test_no_write_through_a_link_reaches_the_users_files(project, tmp_path):
    root = project.root
    project.write({"cache/w.pt": "mine", ".venv/pyvenv.cfg": "mine", tmp_path / "disk/w.pt": "mine"})
    project.write({tmp_path / "beside/rows": "rows"})
    (tmp_path / "way back").symlink_to(root / "cache")
    committed = {"far": root / "cache", "around": "../way back", "up": "..", "top": tmp_path, "env": root / ".venv"}
    others = {"near": "cache", "absolute": root / "cache", "out": tmp_path / "disk", "loop": "loop", "above": ".."}
    for name, target in (committed | others).items():
        (root / name).symlink_to(target)
    (tmp_path / "disk/again").symlink_to(tmp_path / "disk")
    project.git("add", *committed)
    project.git("commit", "-m", "links")
    tree = check_out(project).checkout
    assert (tree / "up/beside/rows").read_text() == "rows"
    outer = [f"{name}/{root.name}/cache" for name in ("up", "top", "above")]
    for folder in ("far", "around", "near", "absolute", "out", *outer):
        assert (tree / folder / "w.pt").read_text() in ("mine", "the ref's")
        (tree / folder / "w.pt").write_text("the ref's")
    assert not (tree / "env/pyvenv.cfg").exists()
    assert {(folder / "w.pt").read_text() for folder in (root / "cache", tmp_path / "disk")} == {"mine"}


def test_nothing_is_copied_through_a_link_that_only_the_ref_has(project, tmp_path):
    (tmp_path / "disk").mkdir()
    (project.root / "data").symlink_to(tmp_path / "disk")
    project.commit()
    project.git("rm", "data")
    project.write({"data/rows": ""})
    check_out(project)
    assert not list((tmp_path / "disk").iterdir())


def test_a_file_that_a_filter_stores_elsewhere_is_a_copy(project):
    """As with Git LFS."""
    project.git("config", "filter.store.clean", "cat > .git/stored; echo pointer")
    project.git("config", "filter.store.smudge", f"cat > /dev/null; cat '{project.root}/.git/stored'")
    project.commit({".gitattributes": "*.pt filter=store\n", "w.pt": "weights"})
    copy = check_out(project).checkout / "w.pt"
    assert copy.read_text() == "weights"
    copy.write_text("the ref's")
    assert {(project.root / name).read_text() for name in ("w.pt", ".git/stored")} == {"weights"}


class TestBuilds:
    @pytest.fixture
    def build(self, project, pool):
        project.write({"a.so": "old", "b.so": "old", "a.o": "old", "cache/CMakeCache.txt": ""})
        return lambda command, timeout=60: check_out(
            project, build=building.Build(command, project.root, os.environ, timeout, pool)
        )

    def test_only_what_the_command_made_counts_as_built(self, project, build):
        redirect = build(f"test ! -e a.so -a ! -e a.o -a ! -e cache && echo new > '{project.root}/a.so'")
        assert [(tree / "a.so").read_text() for tree in (redirect.live, redirect.checkout)] == ["old", "new\n"]
        built, copied = (str(redirect.checkout / name) for name in ("a.so", "b.so"))
        Provenance(redirect).require({built: built}, redirect.checkout)
        with pytest.raises(UsageError, match=r"library b\.so.*--alma-against-build"):
            Provenance(redirect).require({copied: copied}, redirect.checkout)

    def test_generated_modules_are_shared_only_until_they_are_built(self, project, build):
        project.write({".gitignore": "*_pb2.py", "a_pb2.py": "", "b_pb2.py": ""})
        os.utime(project.root / "a_pb2.py", (0, 0))
        redirect = build("touch a_pb2.py")
        files = [str(redirect.checkout / name) for name in ("a_pb2.py", "b_pb2.py", "src/shop/__init__.py")]
        assert Provenance(redirect).generated_code(files) == {"b_pb2.py"}

    def test_a_failure_shows_the_output(self, build):
        with pytest.raises(building.BuildFailed, match=r"exited with status 3\.\nk\.c: error"):
            build("echo k.c: error >&2; exit 3")
        with pytest.raises(building.BuildFailed, match=r"took more than 0\.05 s"):
            build("sleep 60", timeout=0.05)

    def test_a_command_may_not_replace_the_users_install(self):
        for command in ("pip install -e .", "uv pip install '.[dev]'", "python setup.py develop", "pip3 install -ve ."):
            with pytest.raises(UsageError, match="replace your own install"):
                building.refuse_installing(command)
        for command in (
            "pip install cython && make -C .",
            "pip install --target=out .",
            "python setup.py build_ext -i",
        ):
            building.refuse_installing(command)

    def test_an_untracked_program_is_not_the_refs(self, project):
        shutil.copy(shutil.which("true"), project.root / "decoder")
        redirect = check_out(project)
        assert not (redirect.checkout / "decoder").exists()
        assert "--alma-against-build" in Record.of(redirect).advice_on("No such file or directory: './decoder'")

    def test_a_library_that_the_ref_lacks_is_noticed_in_the_candidate(self, project, monkeypatch):
        monkeypatch.setattr(untracked, "MOST_BYTES", 1)
        project.write({"k.so": "large"})
        library = str(project.root / "k.so")
        with pytest.raises(UsageError, match="not rebuilt for the ref"):
            Provenance(check_out(project)).require({library: library}, project.root)
        shared = check_out(project, share=["k.so"])
        Provenance(shared).require({library: library}, shared.checkout)


def test_a_submodule_is_at_the_refs_commit(project, tmp_path):
    library = Project(tmp_path / "library")
    library.commit({"layer.py": "old"})
    project.git("-c", "protocol.file.allow=always", "submodule", "add", str(library.root), "vendor")
    project.commit()
    Project(project.root / "vendor").commit({"layer.py": "new"})
    project.write({"vendor/w.pt": "mine"})
    tree = check_out(project).checkout
    assert [(tree / "vendor" / name).read_text() for name in ("layer.py", "w.pt")] == ["old", "mine"]
    assert not (tree / "vendor/w.pt").samefile(project.root / "vendor/w.pt")


def test_a_git_hooks_variables_are_ignored(project, monkeypatch):
    before = project.state()
    monkeypatch.setenv("GIT_INDEX_FILE", str(project.root / ".git/index"))
    monkeypatch.setenv("GIT_DIR", "elsewhere")
    assert (check_out(project).checkout / "pyproject.toml").exists()
    monkeypatch.undo()
    assert project.state() == before


def test_a_shallow_clone_is_told_a_fetch_that_works(project, tmp_path):
    project.git("branch", "release")
    project.commit()
    project.git("clone", "--depth=1", project.root.as_uri(), str(tmp_path / "clone"))
    clone = Repository.around(tmp_path / "clone")
    with pytest.raises(UsageError, match=r"shallow clone.*fetch-depth: 0") as caught:
        clone.commit("origin/release")
    clone.run(*str(caught.value).split("`")[1].split()[1:])
    assert clone.commit("origin/release") == project.git("rev-parse", "release")


@pytest.mark.parametrize("ref", ["HEAD~1", "HEAD^", "origin/main~2^", "origin/release~1"])
def test_a_shallow_clone_is_told_how_to_get_an_ancestor(project, tmp_path, ref):
    for _ in range(4):
        project.commit()
    project.git("branch", "release", "HEAD~1")
    project.git("clone", "--depth=1", project.root.as_uri(), str(tmp_path / "clone"))
    clone = Repository.around(tmp_path / "clone")
    with pytest.raises(UsageError, match="shallow clone") as caught:
        clone.commit(ref)
    clone.run(*str(caught.value).split("`")[1].split()[1:])
    assert clone.commit(ref) == project.git("rev-parse", ref.removeprefix("origin/"))


def test_a_shallow_clone_is_told_the_remote_branch_that_it_has(project, tmp_path):
    project.commit()
    project.git("clone", "--depth=1", project.root.as_uri(), str(tmp_path / "clone"))
    clone = Repository.around(tmp_path / "clone")
    clone.run("branch", "--move", "feature")
    with pytest.raises(UsageError, match="Did you mean 'origin/main'"):
        clone.commit("main")


def test_committed_links_lead_where_they_do_in_a_clone(project, tmp_path):
    project.write({tmp_path / "datasets/rows.txt": "outside"})
    links = {"data": "../datasets", "src/data": "../../datasets", "near": "src", "far": project.root / "src"}
    for name, target in links.items():
        (project.root / name).symlink_to(target)
    project.git("add", *links)
    project.git("commit", "-m", "links")
    tree = check_out(project).checkout
    assert [(tree / name / "rows.txt").read_text() for name in ("data", "src/data")] == ["outside"] * 2
    assert [(tree / name).resolve() for name in ("near", "far")] == [tree / "src"] * 2


class TestAbsolutePaths:
    @pytest.fixture
    def rebase(self, project):
        project.write({"cache/hub/model.bin": "", ".venv/pyvenv.cfg": "", "../a repository 2/x": ""})
        (project.root / "current").symlink_to("pyproject.toml")
        redirect = check_out(project)
        return redirect, redirect.checkout

    def test_paths_into_the_work_tree_are_the_refs(self, project, rebase):
        redirect, tree = rebase
        for form in ("{0}", "{0}/", "--cfg={0}/pyproject.toml", "-C{0}/src", "key={0}/src,{0}/examples:/usr"):
            assert redirect.moved_word(form.format(project.root)) == form.format(tree)
        for form in ("--out={0}/not yet/best.pt", "{0}/a,{0}", "sqlite:///{0}/runs.db", "make -C '{0}' -I{0}/src"):
            assert redirect.moved_word(form.format(project.root)) == form.format(tree)
        names = {"CONFIG": "current", "MODEL_CACHE": "cache/hub", "LD_LIBRARY_PATH": "build"}
        given = {variable: f"{project.root}/{name}" for variable, name in names.items()}
        assert redirect.moved_variables(given) == {variable: f"{tree}/{name}" for variable, name in names.items()}

    def test_all_else_stays(self, project, rebase):
        root = str(project.root)
        variables = dict.fromkeys(("HOME", "PATH", "TMPDIR", "PYTHONPATH", "PYTEST_ALMA_CACHE"), root)
        variables |= {"HF_HOME": f"{root}/cache/hub", "VIRTUAL_ENV": f"{root}/.venv", "SPACED": f"{root} 2/x"}
        variables |= {"SIBLING": f"{root}2", "LONG": f"/{'x' * 5000}", "URL": "https://example.invalid/a?b=c"}
        assert rebase[0].moved_variables(variables) == variables


def test_no_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(UsageError, match=r"not in a usable git repository.*--alma-baseline"):
        Repository.around(tmp_path)


def test_the_same_code_is_recognised(project):
    repository = Repository.around(project.root)
    first = repository.commit("HEAD")
    assert not repository.matches(first)
    second = project.commit()
    assert (repository.matches(first), repository.matches(second)) == (False, True)


def test_a_path_added_later_still_leads_to_the_ref(project):
    project.write({"src/fresh.py": ""})
    redirect = check_out(project)
    script = f"""
import importlib.util, sys
from pathlib import Path
from pytest_alma.gate.checkout.redirect import Redirect
Redirect(Path({str(redirect.live)!r}), Path({str(redirect.checkout)!r})).install()
sys.path.insert(0, {str(project.root / "src")!r})
import shop
print(shop.SIDE)
import fresh
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "ref\n"
    assert "No module named 'fresh'" in done.stderr


class TestProvenance:
    @pytest.fixture
    def library(self, tmp_path):
        return tmp_path / "environment/site-packages"

    def require(self, project, **modules):
        redirect = check_out(project)
        files = {name.replace("__", ".", 1): str(redirect.checkout / file) for name, file in modules.items()}
        Provenance(redirect).require(files, redirect.checkout)

    def test_a_library_may_share_a_name_with_the_project(self, project, library):
        project.write({library / "datasets/__init__.py": "LIBRARY = 1\n"})
        self.require(project, shop="src/shop/__init__.py", datasets=library / "datasets/__init__.py")

    def test_a_module_from_the_work_tree(self, project):
        with pytest.raises(UsageError, match="loaded from the work tree"):
            self.require(project, shop=project.root / "src/shop/__init__.py")

    @pytest.mark.parametrize("variable", ["PYTEST_ALMA_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"])
    def test_a_compile_cache_in_the_work_tree(self, project, monkeypatch, variable):
        project.write({"cache/ab/graph.py": "", "cache/ab/kernel.so": ""})
        monkeypatch.setattr(tempfile, "tempdir", None)
        monkeypatch.setenv(variable, str(project.root / "cache"))
        self.require(project, graph=project.root / "cache/ab/graph.py", kernel=project.root / "cache/ab/kernel.so")

    @pytest.mark.parametrize(
        ("cache", "file"), [(".", "src/new.py"), ("src", "src/new.py"), ("cache", "cache/shop/__init__.py")]
    )
    def test_a_cache_excuses_none_of_the_projects_code(self, project, monkeypatch, cache, file):
        project.write({file: "SIDE = 'candidate'\n"})
        monkeypatch.setenv("PYTEST_ALMA_CACHE", str(project.root / cache))
        with pytest.raises(UsageError, match="loaded from the work tree"):
            self.require(project, shop=project.root / file)

    def test_an_ignored_build_of_the_work_tree(self, project):
        project.write({"cache/lib/shop/__init__.py": "SIDE = 'candidate'\n"})
        with pytest.raises(UsageError, match="a build of the work tree"):
            self.require(project, shop="cache/lib/shop/__init__.py")

    def test_a_module_from_another_clone(self, project, tmp_path):
        project.write({tmp_path / "clone/shop/__init__.py": "SIDE = 'third'\n"})
        with pytest.raises(UsageError, match="installed copy"):
            self.require(project, shop=tmp_path / "clone/shop/__init__.py")

    @pytest.mark.parametrize("known_by", ["name", "origin"])
    def test_a_plain_install_of_an_older_version(self, project, library, known_by):
        info = library / ("web_shop-1.dist-info" if known_by == "name" else "other-1.dist-info")
        project.write({library / "shop/__init__.py": "SIDE = 'older'\n", info / "RECORD": "shop/__init__.py,,\n"})
        if known_by == "origin":
            project.write({info / "direct_url.json": json.dumps({"url": project.root.as_uri(), "dir_info": {}})})
        with pytest.raises(UsageError, match=r"installed copy.*pip install -e"):
            self.require(project, shop=library / "shop/__init__.py")

    @pytest.mark.parametrize("built", ["in place", "into site-packages"])
    def test_a_compiled_extension(self, project, library, built):
        file = "src/shop/_C.so" if built == "in place" else library / "shop/_C.so"
        project.write({file: "binary"})
        with pytest.raises(UsageError, match=r"shop\._C.*compiled extension"):
            self.require(project, shop="src/shop/__init__.py", shop___C=file)
