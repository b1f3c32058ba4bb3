"""Finds what brought a failure about, by halving: the tests that ran before it, or the commits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.git import check_out, commit_named, git
from rocm_ci.jobs.experiments import Observation

T = TypeVar("T")


def narrow(suspects: Sequence[T], fails_after: Callable[[list[T]], bool]) -> list[T]:
    """The suspects that a failure needs, in order, given that it comes after all of them and not after none.

    The shortest beginning that suffices ends in a culprit, so each costs about log2(n) questions.
    """
    found: list[T] = []
    left = list(suspects)
    while left:
        last = bisect_left(range(1, len(left)), True, key=lambda size: fails_after(left[:size] + found))
        found.insert(0, left[last])
        del left[last:]
        if left and fails_after(found.copy()):
            break
    return found


_MARKS = {"passed": "good", "failed alike": "bad"}
_ONLY_SKIPPED_LEFT = 2  # An exit status of `git bisect`.


def commit_range(root: Path, good: str, bad: str) -> tuple[str, str]:
    """Both commits in full, once it is sure that the checkout has the history between them."""
    ends = []
    for name in (good, bad):
        ends.append(commit_named(root, name))
        if not ends[-1]:
            raise UsageError(f"{root} has no commit {name}. Check the name, or fetch more history.")
    if ends[0] == ends[1] or git(root, "merge-base", *ends, also=1) != ends[0]:
        raise UsageError(f"--good {good} is no ancestor of the run's commit, {bad}. Name an earlier one.")
    return ends[0], ends[1]


def first_bad(root: Path, good: str, bad: str, try_tree: Callable[[Path, str], Observation]) -> str | None:
    """None if the good commit fails too. `try_tree` gets a work tree and its commit.

    A commit that neither passes nor fails alike is skipped.
    """
    with TemporaryDirectory(prefix="rocm-ci-", ignore_cleanup_errors=True) as scratch:
        tree = Path(scratch).resolve() / root.name

        def observe(commit: str) -> Observation:
            check_out(root, tree, commit)
            return try_tree(tree, commit)

        if observe(bad) != "failed alike":
            raise UnsoundError(
                f"A clean checkout of {bad} does not fail alike. Look for files that are not committed."
            )
        if (at_good := observe(good)) == "failed alike":
            return None
        # Where one failure took the place of another, that other one is as good as a pass.
        marks = _MARKS | ({at_good: "good"} if at_good == "failed in another way" else {})
        git(tree, "bisect", "start", "--no-checkout", bad, good)
        tried = {good, bad}
        while (commit := git(tree, "rev-parse", "BISECT_HEAD")) not in tried:
            tried.add(commit)
            git(tree, "bisect", marks.get(observe(commit), "skip"), commit, also=_ONLY_SKIPPED_LEFT)
        left = git(tree, "rev-list", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()
    if len(left) > 1:
        raise UnsoundError(f"Some commits could not be tested. The first bad one is among {', '.join(left)}.")
    return left[0]
