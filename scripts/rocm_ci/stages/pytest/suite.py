"""From pytest's collection to the tests that this job must run."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rocm_ci.results.completeness import add_to_digest
from rocm_ci.results.journal import Selected
from rocm_ci.results.model import Attempt
from rocm_ci.results.names import covering
from rocm_ci.runner.context import StageContext
from rocm_ci.scheduling.cases import Case, shard_of, weigh
from rocm_ci.stages.pytest.settings import Settings


@dataclass
class Entry:
    """Stands for a file or a folder that failed to collect, or skipped itself."""

    id: str
    path: str
    attempt: Attempt
    log: str = ""


@dataclass
class File:
    ids: list[str]  # All that pytest collected from it, whether this job runs them or not.
    signature: int = 0


class Suite:
    def __init__(
        self, context: StageContext, settings: Settings, runs: list[dict[str, Any]], entries: list[Entry]
    ) -> None:
        self._context = context
        self.files: dict[str, File] = {}
        self._multi_gpu: set[Case] = set()
        collected = self._read(runs, settings)
        # Doctests and tests can each report one file. It stands once, and a failure wins.
        failures_last = sorted(entries, key=lambda entry: entry.attempt.outcome != "skipped")
        entries = list({entry.id: entry for entry in failures_last}.values())
        cases, self.entries = self._narrowed(collected, entries)
        if context.left.only is not None:
            cases, self.entries = self._outstanding(cases, self.entries, context.left.only)
        elif shard := context.plan.shard:
            ids = [*(case.key[0] for case in cases), *(entry.id for entry in self.entries)]
            context.journal.collection(*add_to_digest((0, 0), ids))
            weigh(cases)
            cases, self.entries = shard_of(cases, *shard), self.entries if shard.number == 1 else []
        self._select(cases)
        self._clear_mended_entries(collected, entries)
        self.cases = self._without_known_skips(cases)

    def _read(self, runs: list[dict[str, Any]], settings: Settings) -> list[Case]:
        context = self._context
        history = context.history.for_stage(context.plan.mode, context.stage.name)
        whole_files = settings.dist in ("loadfile", "loadscope") or context.stage.isolate == "file"
        reruns = settings.rerun_count
        seen: Counter[str] = Counter()
        cases = []
        for run in runs:
            path = run["path"]
            file = self.files.setdefault(path, File([]))
            file.signature += run["signature"]
            groups = (f"file {path}",) if whole_files else ()
            for test_id, line, family, marks in run["tests"]:
                case = Case((test_id, seen[test_id]), path, len(file.ids), line, family, None, reruns, groups)
                seen[test_id] += 1
                file.ids.append(test_id)
                if past := history.get(test_id):
                    case.past_seconds, case.failed_last_time = past.seconds, past.outcomes.endswith("f")
                if marks:
                    case.timeout, case.reruns = marks.get("timeout"), marks.get("reruns", reruns)
                    case.groups += tuple(marks.get("groups", ()))
                    if marks.get("multi_gpu"):
                        self._multi_gpu.add(case)
                cases.append(case)
        return cases

    def _narrowed(self, cases: list[Case], entries: list[Entry]) -> tuple[list[Case], list[Entry]]:
        stage, only = self._context.stage, self._context.plan.only
        if stage.multi_gpu_marked is not None:
            cases = [case for case in cases if (case in self._multi_gpu) == stage.multi_gpu_marked]
        if stage.exclude:
            excluded = covering(stage.exclude)
            cases = [case for case in cases if not excluded(case.key[0])]
            entries = [entry for entry in entries if not excluded(entry.id)]
        if only:
            wanted = covering(only)
            cases = [case for case in cases if wanted(case.key[0])]
            entries = [entry for entry in entries if wanted(entry.id) or any(map(covering([entry.id]), only))]
        return cases, entries

    def _outstanding(
        self, cases: list[Case], entries: list[Entry], only: set[tuple[str, int]]
    ) -> tuple[list[Case], list[Entry]]:
        """A file that could not be collected before now has tests of its own."""
        within = covering({name for name, _ in only} - {case.key[0] for case in cases})
        cases = [case for case in cases if case.key in only or within(case.key[0])]
        return cases, [entry for entry in entries if within(entry.id)]

    def _select(self, cases: list[Case]) -> None:
        journal, directory = self._context.journal, self._context.directory
        files: list[tuple[str | None, list[Selected]]] = [
            (os.path.relpath(path, directory), [(*case.key, case.line) for case in run])
            for path, run in groupby(cases, key=lambda case: case.path)
        ]
        files += [
            (os.path.relpath(entry.path or directory, directory), [(entry.id, 0, None)])
            for entry in self.entries
        ]
        journal.select_files(files)
        for entry in self.entries:
            entry.attempt.log = journal.logs.save(entry.id, entry.log) if entry.log else None
            journal.attempt((entry.id, 0), entry.attempt)

    def _clear_mended_entries(self, collected: list[Case], entries: list[Entry]) -> None:
        """In a rerun, an entry passes once pytest collects tests under it."""
        if not self._context.left.red:
            return
        ids = {*(case.key[0] for case in collected), *(entry.id for entry in entries)}
        parents = {
            parent for test_id in ids - {entry.id for entry in entries} for parent in _parents(test_id)
        }
        for key in sorted(self._context.left.red):
            if key[0] in parents and key[0] not in ids:
                self._context.journal.attempt(key, Attempt("passed", phase="import"))

    def _without_known_skips(self, cases: list[Case]) -> list[Case]:
        skip = self._context.skip
        kept = []
        for case in cases:
            if skip and (rule := skip(case.key[0])):
                self._context.journal.attempt(case.key, Attempt("skipped", message=f"known issue: {rule}"))
            else:
                kept.append(case)
        return kept


def _parents(test_id: str) -> Iterable[str]:
    path, *names = test_id.partition("[")[0].split("::")
    folders = path.split("/")
    yield from ("/".join(folders[:depth]) for depth in range(1, len(folders) + 1))
    yield from ("::".join([path, *names[:depth]]) for depth in range(1, len(names)))
