"""The names of tests: which tests a name covers, and how other tools spell them."""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache


def covering(names: Iterable[str], wildcards: bool = False) -> Callable[[str], bool]:
    """A test for whether an id is one of these names, or lies under one, and never by a mere prefix.

    A folder, a file, a class, a function or a target covers the tests in it.
    """
    exact = {plain_label(name).removeprefix("./").rstrip("/") for name in names}
    above = tuple(name + joint for name in exact for joint in ("::", "/", "["))
    patterns = [name for name in exact if "*" in name] if wildcards else []
    forms = [wildcard(name + below) for name in patterns for below in ("", "::*", "/*", "[*")]

    def covers(test_id: str) -> bool:
        test_id = plain_label(test_id)
        return test_id in exact or test_id.startswith(above) or any(form(test_id) for form in forms)

    return covers


def plain_label(label: str) -> str:
    """A Bazel label as people write it. Events spell `@jax//` as `@@jax//`, `@@jax~//` or `@@jax+//`."""
    if not label.startswith("@") or not (found := re.fullmatch(r"@@?([^/]*)(//.*)", label)):
        return label
    # A module's repository is MODULE+VERSION, and an extension's is MODULE+VERSION+EXTENSION+NAME.
    words = re.split("[+~]", found[1])
    name = words[-1 if len(words) > 2 else 0]
    return f"@{name}{found[2]}" if name else found[2]


def junit_names(node_id: str) -> tuple[str, str]:
    """The class and name under which pytest writes a node id to JUnit."""
    address, bracket, parameters = node_id.partition("[")
    above, separator, name = address.rpartition("::")
    return (_dotted(above), name + bracket + parameters) if separator else ("", node_id)


@lru_cache(maxsize=64)
def _dotted(address: str) -> str:
    file, *classes = address.split("::")
    is_bazel_label = file.startswith("//")
    return ".".join([file if is_bazel_label else file.removesuffix(".py").replace("/", "."), *classes])


@cache
def wildcard(pattern: str) -> Callable[[str], bool]:
    """A matcher for a pattern in which only `*` is special, since ids are full of brackets."""
    first, *rest = pattern.split("*")
    if not rest:
        return pattern.__eq__
    *middle, last = rest

    def matches(text: str) -> bool:
        if not text.startswith(first):
            return False
        position = len(first)
        for part in middle:
            position = text.find(part, position)
            if position < 0:
                return False
            position += len(part)
        return text.endswith(last, position)

    return matches


def parents(test_id: str) -> Iterable[str]:
    """The folders, the file and the classes that a test lies in, outermost first."""
    path, *names = test_id.partition("[")[0].split("::")
    folders = path.split("/")
    yield from ("/".join(folders[:depth]) for depth in range(1, len(folders) + 1))
    yield from ("::".join([path, *names[:depth]]) for depth in range(1, len(names)))
