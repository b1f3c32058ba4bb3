"""Runs one test with the stage's arguments, in this process and on this terminal.

The project's Python runs this file. Its arguments are the test's id and file, a file to make if the test
passes, and then pytest's own.
"""

import os
import re
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())  # As `python -m pytest` does.

import pytest

# Workers, limits and retries are in a debugger's way, and the run's own files must stay as they are.
_OFF = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "forked": False,
    "timeout": 0,
    "session_timeout": None,
    "reruns": 0,
    "xmlpath": None,
    "htmlpath": None,
    "lf": False,
}


def _shape(test_id: str) -> str:
    return re.sub(r"0x[0-9a-f]{6,}", "", test_id)


class Single:
    def __init__(self, test_id: str, path: str) -> None:
        self.outcomes: set[str] = set()
        self._id, self._path = test_id, path

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Any:
        early_config.known_args_namespace.no_cov = True  # Its tracer takes pdb's place.
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        vars(config.option).update(
            {name: value for name, value in _OFF.items() if hasattr(config.option, name)}
        )
        config.option.no_cov, config.option.pyargs, config.args[:] = True, False, [self._path]
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        own = [item for item in items if item.nodeid == self._id]
        # An address in an id differs each time. All that fit run, lest another case pass for this one.
        own = own or [item for item in items if _shape(item.nodeid) == _shape(self._id)]
        items[:] = own or [item for item in items if item.nodeid.startswith(f"{self._id}::")]
        for item in items:
            for node in item.listchain():
                node.own_markers[:] = [
                    one for one in node.own_markers if one.name not in ("timeout", "flaky", "forked")
                ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or report.when == "call":
            self.outcomes.add(report.outcome)


if __name__ == "__main__":
    name, file, mark, *arguments = sys.argv[1:]
    status = pytest.main(["--capture=no", *arguments], plugins=[single := Single(name, file)])
    if status == 0 and "passed" in single.outcomes and os.environ.get("RANK", "0") == "0":
        Path(mark).touch()
    sys.exit(status)
