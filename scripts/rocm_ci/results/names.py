"""The names of tests, as people write them."""

import re


def plain_label(label: str) -> str:
    """A Bazel label as people write it. Events spell `@jax//` as `@@jax//`, `@@jax~//` or `@@jax+//`."""
    if not label.startswith("@") or not (found := re.fullmatch(r"@@?([^/]*)(//.*)", label)):
        return label
    # A module's repository is MODULE+VERSION, and an extension's is MODULE+VERSION+EXTENSION+NAME.
    words = re.split("[+~]", found[1])
    name = words[-1 if len(words) > 2 else 0]
    return f"@{name}{found[2]}" if name else found[2]
