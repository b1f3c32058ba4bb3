"""Reads the records of formats 1 and 2 as those of today.

They kept less, so some facts must be read out of a test's id, its source or one of our own sentences.
"""

import json
import re
from typing import Any

import msgspec

from rocm_ci.journal.generated import function_of
from rocm_ci.journal.model import TestResult
from rocm_ci.journal.records import AnyRecord, Record

_LISTS = {"lists": True}
_TRAITS = {
    "pytest": {**_LISTS, "needs_pytest": True},
    "gtest": _LISTS,
    "ctest": _LISTS,
    "scripts": _LISTS,
    "bazel": {"has_targets": True, "uses_environment": False},
}
_FAILED_STEPS = {"Setup failed (": "setup", "The build failed (": "build", "The install failed (": "install"}
_TARGET = re.compile(r"(?:@[^/]*)?//(?:(?!::).)*(?:::shard \d+)?")  # Or a shard of one, but not a case.


def upgraded(line: bytes) -> Record:
    record = json.loads(line)
    match record["event"]:
        case "job" if plan := record.get("plan"):
            plan["verdict"] = {"fail-on": "new"} if plan.get("fail_on_new") else {}
            if "max_new_skips" in plan:
                plan["verdict"]["max-new-skips"] = plan["max_new_skips"]
            for stage in plan["stages"]:
                _add_traits(stage)
        case "stage":
            _add_traits(record)
        case "selected":
            record["event"] = "listed"
        case "problem":
            steps = (code for words, code in _FAILED_STEPS.items() if words in record["message"])
            record["code"] = next(steps, "other")
    return msgspec.convert(record, AnyRecord)  # type: ignore[no-any-return]


def _add_traits(stage: dict[str, Any]) -> None:
    stage.setdefault("traits", _TRAITS.get(stage.get("kind", "pytest"), {}))


def identify(test: TestResult, lists: bool) -> None:
    """Fills in the function and kind of a test of an older journal. `lists` is its stage's trait."""
    if test.function == test.id:
        first = test.job.first
        test.function = function_of(test.id, first.directory if first.rules else "") or test.id
    if not lists and (test.id == test.stage or _TARGET.fullmatch(test.id)):
        test.kind = "program"
