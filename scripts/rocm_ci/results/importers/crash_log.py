"""Reads pytest-abort's `crashed_tests.jsonl`."""

import json
from pathlib import Path

from rocm_ci.results.importers.cases import Case, read_bounded, seconds_from
from rocm_ci.results.model import Attempt
from rocm_ci.text import decode, one_line


def read_crash_log(path: Path) -> tuple[list[Case], list[int]]:
    """The crashed tests, and the numbers of the lines that hold no record. A repeated id crashed again."""
    cases: dict[str, Case] = {}
    unreadable = []
    for number, line in enumerate(decode(read_bounded(path)).split("\n"), 1):
        if not (line := line.strip("\ufeff \t\r\x1a")):
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(node_id := record.get("nodeid"), str) and node_id:
            case = cases.setdefault(node_id, Case(node_id, [], node_id.partition("::")[0]))
            case.attempts.append(_attempt(record))
        else:
            unreadable.append(number)
    return list(cases.values()), unreadable


def _attempt(record: dict[str, object]) -> tuple[Attempt, str]:
    reason = str(record.get("reason") or "The test crashed.")
    gpus = (gpu.strip() for gpu in str(record.get("gpu_id")).split(","))
    signal = record.get("signal")
    attempt = Attempt(
        "crashed",
        seconds_from(record.get("duration")),
        devices=tuple(gpu for gpu in gpus if gpu.isdecimal()),
        signal=one_line(signal, 20) if isinstance(signal, str) else None,
        message=one_line(reason),
    )
    return attempt, reason
