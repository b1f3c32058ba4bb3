"""Declares GoogleTest to the config, the runner and the causes."""

import re
from dataclasses import replace

from rocm_ci.frameworks.gtest.executor import GoogleTestExecutor
from rocm_ci.plan import Traits
from rocm_ci.runner.framework import USUAL_KEYS, FailedAssertion, FailureReader, Framework, Guarantee
from rocm_ci.settings.shapes import TEXTS, Key

_SOURCE_LINE = re.compile(r"\.(?:c|cc|cpp|cxx|cu|hip|h|hpp):\d+")
_HEADING = re.compile(rf"^(\S+{_SOURCE_LINE.pattern})(?:: Failure)?\n(?:Failed\n)?(?=\S)", re.MULTILINE)
_VALUE = re.compile(r"Which is:|Actual:|evaluates to")


def _first_assertion(log: str) -> FailedAssertion | None:
    # The first search only spares the second, slow one.
    if not (found := _SOURCE_LINE.search(log) and _HEADING.search(log)):
        return None
    message = log[found.end() : found.end() + 2000].partition("\n\n")[0].partition("\n[")[0]
    lines = (line for line in message.split("\n")[:4] if not _VALUE.search(line))
    return FailedAssertion(
        found[1], found.end(), [(line, line.startswith(("  ", "Value of: "))) for line in lines]
    )


FRAMEWORK = Framework(
    name="gtest",
    title="GoogleTest",
    ids="BINARY::SUITE.CASE",
    traits=Traits(lists=True),
    guarantees=set(Guarantee),
    key=Key(TEXTS, "Makes this a GoogleTest stage, with the binaries that these patterns match."),
    heeds={*USUAL_KEYS, "isolate", "import-timeout", "shorten-hangs"},
    build=lambda stage, own, _: replace(stage, paths=own.get("gtest")),
    executor=GoogleTestExecutor,
    reader=FailureReader(
        failed_test=r"\[  FAILED  \] ([\w/]+\.[\w/]+)",
        first_assertion=_first_assertion,
        left_mid_test=lambda log: log.rfind("[ RUN      ] ") > log.rfind("[==========] "),
        headings=("these values:",),
        value_labels=("evaluates to",),
    ),
)
