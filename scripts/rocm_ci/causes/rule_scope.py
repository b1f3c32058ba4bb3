"""Chooses the test names and modes of a drafted rule, so that it covers no test that did not fail so."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from rocm_ci.journal.model import TestResult
from rocm_ci.journal.names import covering

_FEW = 20  # Cases of one function that are still listed one by one.


def as_written(text: str) -> str:
    """The text as a rule can hold it: `*` stands for whatever YAML cannot."""
    return text if text.isprintable() else "".join(mark if mark.isprintable() else "*" for mark in text)


class Siblings:
    """The tests of the files that have red ones."""

    def __init__(self, tests: Iterable[TestResult], red: Iterable[TestResult]) -> None:
        files = {test.path for test in red}
        self._by_id: dict[str, list[TestResult]] = defaultdict(list)
        for test in tests:
            if test.path in files:
                self._by_id[test.id].append(test)
        self._ids = sorted(self._by_id)

    def modes(self, test_id: str, cause: Collection[TestResult]) -> tuple[str, ...]:
        """The modes in which the test has this cause. Empty if that is wherever it ran."""
        ran = [test for test in self._by_id[test_id] if test.outcome not in ("skipped", "not-run")]
        failed = {test.mode for test in ran if test in cause}
        return tuple(sorted(failed)) if any(test.mode not in failed for test in ran) else ()

    def names(self, ids: Collection[str]) -> tuple[list[str], list[str]]:
        """Names that cover these tests, and the other tests that those cannot help covering."""
        functions = defaultdict(list)
        for test_id in sorted(ids):
            functions[test_id.partition("[")[0]].append(test_id)
        names: list[str] = []
        for cases in functions.values():
            pattern = _pattern(cases) if len(cases) > _FEW else None
            fits = pattern and all(one in ids for one in self._covered(pattern))
            names += [pattern] if pattern and fits else map(as_written, cases)
        others = {as_written(one) for name in names for one in self._covered(name) if one not in ids}
        return names, sorted(name for name in others if not any(one in ids for one in self._covered(name)))

    def _covered(self, name: str) -> Iterator[str]:
        start, covers = name.partition("*")[0], covering([name], wildcards=True)
        for place in range(bisect_left(self._ids, start), len(self._ids)):
            if not (test_id := self._ids[place]).startswith(start):
                break
            if covers(test_id) or self._by_id[test_id][0].function == name:
                yield test_id


def _pattern(cases: Sequence[str]) -> str | None:
    """The parameters that all cases share, with `*` for the others. None if they share none."""
    function = cases[0].partition("[")[0]
    rows = [case[len(function) + 1 : -1].split("-") for case in cases]
    if len(set(map(len, rows))) > 1 or not all(case.endswith("]") for case in cases):
        return None
    parts = [column[0] if len(set(column)) == 1 else "*" for column in zip(*rows, strict=True)]
    return as_written(f"{function}[{'-'.join(parts)}]") if set(parts) != {"*"} else None
