"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from rocm_ci.frameworks.registry import FRAMEWORKS
from support.project import ROOT

PACKAGE = ROOT / "scripts/rocm_ci"
BASE = {"errors", "text", "words", "terms", "display"}


def layers():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    return [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])]


def imports(path, relative=True):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (relative or not node.level):
            package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def files_of(layer):
    return [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]


def test_the_table_names_every_package():
    assert set(layers()) == {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("_")}


@pytest.mark.parametrize("layer", layers())
def test_a_package_imports_only_those_above_it(layer):
    allowed = {*layers()[: layers().index(layer) + 1], "__version__"}
    if layer == "signatures":
        allowed = {*BASE, layer}
    for path in files_of(layer):
        ours = {name.split(".")[1] for name in imports(path) if name.startswith("rocm_ci.")}
        assert ours <= allowed, path


def test_no_modules_import_each_other_in_a_cycle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert (
        "rocm_ci.frameworks.pytest.plugin.messages" in graph["rocm_ci.frameworks.pytest.plugin.channel"]
    )  # A relative import.
    TopologicalSorter(graph).prepare()  # Its error names the cycle.


def branches_on_kind(source):
    """The lines that test or look up a stage's `kind`, or compare any `kind` with a stage's."""

    def is_kind(node):
        return getattr(node, "attr", getattr(node, "id", None)) == "kind"

    for node in ast.walk(ast.parse(source)):
        deciding = [getattr(node, name) for name in ("test", "subject", "slice") if hasattr(node, name)]
        if isinstance(node, ast.Compare):
            deciding = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "get":
            deciding = node.args[:1]
        elif isinstance(node, ast.Attribute):
            deciding = [node.value]  # As in `kind.startswith`.
        for kind in filter(is_kind, deciding):
            words = {inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant)}
            if re.search("stage|record", ast.unparse(kind)) or words & {*FRAMEWORKS, "imported"}:
                yield kind.lineno


@pytest.mark.parametrize(
    ("source", "branches"),
    [
        ("one.kind == 'bazel'", True),
        ("kind in ('run', 'pytest')", True),
        ("context.stage.kind != IMPORTED", True),
        ("TABLE[stage.kind]", True),
        ("TABLE.get(stage.kind)", True),
        ("match one.kind:\n case 'run': pass", True),
        ("trial.kind == 'first'", False),
        ("StageStart(stage.name, stage.kind)", False),
    ],
)
def test_a_branch_on_a_kind_is_recognised(source, branches):
    assert any(branches_on_kind(source)) == branches


@pytest.mark.parametrize("layer", [layer for layer in layers() if layer != "frameworks"])
def test_only_frameworks_branch_on_a_stage_s_kind(layer):
    for path in files_of(layer):
        source = path.read_text().replace("FRAMEWORKS[stage.kind]", "framework")
        assert not list(branches_on_kind(source)), f"{path}: ask a trait, or the framework's declaration"


def test_the_worker_needs_only_the_standard_library_and_pytest():
    needed = {
        name.partition(".")[0]
        for path in files_of("frameworks/pytest/plugin")
        for name in imports(path, False)
    }
    assert needed - sys.stdlib_module_names == {"pytest", "_pytest"}


def test_only_the_github_package_reads_github_s_variables():
    for layer in layers()[: layers().index("github")]:
        assert not [path for path in files_of(layer) if '"GITHUB_' in path.read_text()]


def test_a_plain_test_run_loads_no_heavy_library():
    code = "import sys, rocm_ci.cli.jobs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"yaml", "requests", "rich", "chardet", "junitparser", "regex", "pytest"} & set(loaded)
