"""Reads pytest-abort's `crashed_tests.jsonl`."""

import json
import re
from collections.abc import Container, Iterator
from pathlib import Path

from rocm_ci.results.importers.cases import Case, read_bounded, seconds_from
from rocm_ci.results.model import Attempt
from rocm_ci.text import decode, one_line

Place = tuple[str, str, str]  # Mode, stage and id.


def read_crash_log(path: Path, known: Container[Place] = ()) -> tuple[list[Case], list[int]]:
    """The crashes that are not `known`, and the lines that hold no record. A repeated id crashed again."""
    cases: dict[str, Case] = {}
    unreadable = []
    for number, record in _records(decode(read_bounded(path))):
        if isinstance(record, dict) and isinstance(node_id := record.get("nodeid"), str) and node_id:
            if (str(record.get("mode")), str(record.get("stage")), node_id) not in known:
                case = cases.setdefault(node_id, Case(node_id, [], node_id.partition("::")[0]))
                case.attempts.append(_attempt(record))
        else:
            unreadable.append(number)
    return list(cases.values()), unreadable


def _records(text: str) -> Iterator[tuple[int, object]]:
    """Each with its line. A file that some tool made into one JSON list is read too."""
    if text.lstrip().startswith("[") and isinstance(whole := _parsed(text), list):
        yield from ((1, record) for record in whole)
        return
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        line = line.strip("\ufeff \t\x1a,")
        if line and not line.startswith(("#", "//")):
            yield number, _parsed(line)


def _parsed(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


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
