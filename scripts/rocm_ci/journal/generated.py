"""Finds a test's function where no listing told it: for a case from JUnit, or from an older journal.

Only the source can tell whether absl generated a test, since `test_f16` may be either.
"""

import ast
import re
from functools import lru_cache
from pathlib import Path

_SOURCE_LIMIT = 4 << 20
_NAMED = re.compile(r"\bnamed_(?:parameters|product)$")
_NUMBERED = re.compile(r"(?:\b|_)(?:parameters|product|product_testcases)$")


def function_of(test_id: str, directory: str) -> str:
    """As `ListedTest.function`. With no `directory`, no source is read."""
    if "[" in test_id:
        return test_id.partition("[")[0]
    return (directory and _generator_of(test_id, directory)) or ""


def _generator_of(test_id: str, directory: str) -> str | None:
    """None for a test that absl did not generate, and wherever the source leaves a doubt."""
    parts = test_id.split("::", 2)
    if len(parts) != 3 or not parts[0].endswith(".py"):
        return None
    file, owner, name = parts
    defined, generators = _read(Path(directory, file))
    fitting = [function for function, form in generators.get(owner, {}).items() if re.fullmatch(form, name)]
    return f"{file}::{owner}::{fitting[0]}" if len(fitting) == 1 and name not in defined else None


@lru_cache(maxsize=64)
def _read(path: Path) -> tuple[set[str], dict[str, dict[str, str]]]:
    """The names that a file defines, and for each class the form of the names that its functions generate."""
    try:
        if not path.is_file() or path.stat().st_size > _SOURCE_LIMIT:
            return set(), {}
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set(), {}
    nodes = list(ast.walk(tree))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return defined, {node.name: _forms(node) for node in tree.body if isinstance(node, ast.ClassDef)}


def _forms(owner: ast.ClassDef) -> dict[str, str]:
    if not all(ast.unparse(base).endswith("TestCase") for base in owner.bases):
        return {}  # A mixin may bring tests of any name.
    forms = {}
    for function in owner.body:
        if isinstance(function, ast.FunctionDef):
            calls = [ast.unparse(one.func) for one in function.decorator_list if isinstance(one, ast.Call)]
            if any(map(_NAMED.search, calls)):
                forms[function.name] = function.name + ("_.+" if function.name.startswith("test_") else ".+")
            elif any(map(_NUMBERED.search, calls)):
                forms[function.name] = function.name + r"\d+"
    return forms
