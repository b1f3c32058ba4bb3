"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from support.project import ROOT

PACKAGE = ROOT / "scripts/rocm_ci"
BASE = {"errors", "text", "display"}


def layers():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    return [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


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


def test_the_worker_needs_only_the_standard_library_and_pytest():
    needed = {name.partition(".")[0] for path in files_of("worker") for name in imports(path)}
    assert needed - sys.stdlib_module_names == {"pytest", "_pytest"}


def test_only_the_github_package_reads_github_s_variables():
    for layer in layers()[: layers().index("github")]:
        assert not [path for path in files_of(layer) if '"GITHUB_' in path.read_text()]


def test_a_plain_test_run_loads_no_heavy_library():
    code = "import sys, rocm_ci.cli.jobs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"yaml", "requests", "rich", "chardet", "w3lib", "pytest"} & set(loaded)
