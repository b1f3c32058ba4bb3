"""What each kind of stage can do. Code outside `config` and `stages` asks this table, never a kind's name."""

from typing import NamedTuple


class Kind(NamedTuple):
    lists: bool = False  # It lists its tests before it runs any, so it can be sharded and rerun test by test.
    has_targets: bool = False  # Its tests run a target at a time. Once it has ended, a rerun can pick those.
    uses_environment: bool = (
        True  # Its tests get the mode's Python and sanitizer, and bring none of their own.
    )
    needs_pytest: bool = False


KINDS = {
    "pytest": Kind(lists=True, needs_pytest=True),
    "run": Kind(),
    "bazel": Kind(has_targets=True, uses_environment=False),
}


def kind_named(name: str) -> Kind:
    """Results that another tool wrote are of a kind that can do nothing."""
    return KINDS.get(name, Kind())
