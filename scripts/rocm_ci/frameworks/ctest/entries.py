"""CTest's tests, and what ties them together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from rocm_ci.errors import UnsoundError
from rocm_ci.journal.records import TestKey
from rocm_ci.terms import VISIBILITY


@dataclass(eq=False)
class Test:
    key: TestKey
    number: int  # Its place in the unfiltered list, which `-I` takes.
    properties: dict[str, Any]
    command: list[str] = field(default_factory=list)  # Empty if its program is not built.
    is_whole: bool = True  # The list tells all that CTest needs to run it.
    group: list["Test"] = field(default_factory=list)  # All that fixtures or DEPENDS tie it to, in order.
    fixture_tests: list["Test"] = field(default_factory=list)  # The setups and cleanups among those.
    chain: list["Test"] = field(default_factory=list)  # Those that one worker must run in their order.
    comes_last: bool = False  # It cleans up after tests that other workers may run.

    @property
    def number_in_call(self) -> int:
        """Its number in the call that runs it."""
        return 1 if self.is_whole else self.number

    @property
    def is_fixture(self) -> bool:
        return bool(self.values("FIXTURES_SETUP", "FIXTURES_CLEANUP"))

    @property
    def setups(self) -> list["Test"]:
        """The tests that must have passed before it. One setup of a fixture may depend on another."""
        required = self.providers("FIXTURES_SETUP", self.values("FIXTURES_REQUIRED"))
        alike = self.providers("FIXTURES_SETUP", self.values("FIXTURES_SETUP"))
        return [*required, *(test for test in alike if test.key[0] in self.values("DEPENDS"))]

    @property
    def cleanups(self) -> list["Test"]:
        """The tests that must run some time after it."""
        found = self.providers("FIXTURES_CLEANUP", self.values("FIXTURES_REQUIRED", "FIXTURES_SETUP"))
        return [test for test in found if not test.properties.get("DISABLED")]

    @property
    def needs(self) -> set[str]:
        """The fixtures that it requires, and those that their setups require."""
        return set(self.values("FIXTURES_REQUIRED")).union(*(setup.needs for setup in self.setups))

    def values(self, *names: str) -> list[str]:
        return [value for name in names for value in self.properties.get(name, ())]

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """What CTest would give it, but that the lease stays."""
        own = {
            **env,
            **{name: value for name, _, value in (one.partition("=") for one in self.values("ENVIRONMENT"))},
        }
        before = dict(own)
        for name, _, edit in (one.partition("=") for one in self.values("ENVIRONMENT_MODIFICATION")):
            how, _, value = edit.partition(":")
            if how in ("unset", "reset"):
                own.pop(name, None)
                own |= {name: before[name]} if how == "reset" and name in before else {}
            else:
                parts = (
                    [value]
                    if how == "set"
                    else [own.get(name, ""), value][:: -1 if how.endswith("prepend") else 1]
                )
                own[name] = {"path": ":", "cmake": ";"}.get(how.partition("_")[0], "").join(
                    filter(None, parts)
                )
        return {name: value for name, value in own.items() if name not in VISIBILITY} | {
            name: env[name] for name in VISIBILITY if name in env
        }

    def resource_variables(self, gpus: int) -> dict[str, str]:
        """The variables by which CTest would deal this many GPUs to its RESOURCE_GROUPS."""
        groups, dealt = self.properties.get("RESOURCE_GROUPS", ()) if gpus else (), Counter[str]()
        env = {"CTEST_RESOURCE_GROUP_COUNT": str(len(groups))} if groups else {}
        for number, group in enumerate(groups):
            shares = defaultdict[str, list[str]](list)
            for need in group["requirements"]:
                shares[need[".type"]].append(f"id:{dealt[need['.type']] % gpus},slots:{need['slots']}")
                dealt[need[".type"]] += 1
            name = f"CTEST_RESOURCE_GROUP_{number}"
            env[name] = ",".join(sorted(shares))
            env |= {f"{name}_{kind.upper()}": ";".join(own) for kind, own in shares.items()}
        return env

    def providers(self, role: str, fixtures: Iterable[str]) -> list["Test"]:
        """The tests that set up, or clean up, any of these fixtures."""
        wanted = set(fixtures)
        return [test for test in self.fixture_tests if wanted.intersection(test.values(role))]


def in_order(tests: list[Test]) -> list[Test]:
    """Sets each test's ties, and returns the tests in a valid order, with each chain together."""
    by_name, by_fixture = defaultdict[str, list[Test]](list), dict[str, Test]()
    for test in tests:
        by_name[test.key[0]].append(test)
    # CTest gives the order of fixtures as DEPENDS too.
    before = {test: [one for name in test.values("DEPENDS") for one in by_name[name]] for test in tests}
    ties = [(test, other) for test in tests for other in before[test]]
    for test in tests:
        fixtures = test.values("FIXTURES_SETUP", "FIXTURES_REQUIRED", "FIXTURES_CLEANUP")
        ties += [(test, by_fixture.setdefault(name, test)) for name in fixtures]
    chains: list[list[Test]] = []
    last: list[Test] = []
    for group in _connected(tests, ties):
        try:
            group[:] = TopologicalSorter({test: before[test] for test in group}).static_order()
        except CycleError as error:
            raise UnsoundError(f"The tests around {group[0].key[0]} depend on each other.") from error
        fixture_tests = [test for test in group if test.is_fixture]
        for test in group:
            test.group, test.fixture_tests = group, fixture_tests
        asked = [(test, other) for test in group for other in before[test] if not _is_kept(test, other)]
        if any(test.is_fixture or other.is_fixture for test, other in asked):
            chains.append(group)
        else:
            last += [test for test in group if test.values("FIXTURES_CLEANUP")]
            chains += _connected([test for test in group if not test.values("FIXTURES_CLEANUP")], asked)
    for chain in [*chains, last]:  # The cleanups are one chain, so that only one worker waits for the end.
        for test in chain:
            test.chain, test.comes_last = chain, chain is last
    return [test for chain in [*chains, last] for test in chain]


def _is_kept(later: Test, earlier: Test) -> bool:
    """Whether the running of fixtures keeps these two in order, whichever workers they go to."""
    cleaned = later.values("FIXTURES_CLEANUP")
    if earlier.values("FIXTURES_CLEANUP"):
        return bool(cleaned)
    if set(cleaned).intersection(earlier.values("FIXTURES_REQUIRED", "FIXTURES_SETUP")):
        return True
    return earlier in later.setups


def _connected(tests: list[Test], ties: Iterable[tuple[Test, Test]]) -> list[list[Test]]:
    """Parts the tests where nothing ties them, and keeps their order."""
    homes = {test: [test] for test in tests}
    for one, other in ties:
        if homes[one] is not homes[other]:
            small, large = sorted((homes[one], homes[other]), key=len)
            large += small
            homes.update(dict.fromkeys(small, large))
    parts = defaultdict[int, list[Test]](list)
    for test in tests:
        parts[id(homes[test])].append(test)
    return list(parts.values())
