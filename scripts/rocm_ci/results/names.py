"""The names of tests, as people write them."""

import re
from functools import lru_cache


def plain_label(label: str) -> str:
    """A Bazel label as people write it. Events spell `@jax//` as `@@jax//`, `@@jax~//` or `@@jax+//`."""
    if not label.startswith("@") or not (found := re.fullmatch(r"@@?([^/]*)(//.*)", label)):
        return label
    # A module's repository is MODULE+VERSION, and an extension's is MODULE+VERSION+EXTENSION+NAME.
    words = re.split("[+~]", found[1])
    name = words[-1 if len(words) > 2 else 0]
    return f"@{name}{found[2]}" if name else found[2]


_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def without_addresses(test_id: str) -> str:
    """An id that holds an object's address differs from process to process."""
    return _ADDRESS.sub("0x", test_id) if "0x" in test_id else test_id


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
