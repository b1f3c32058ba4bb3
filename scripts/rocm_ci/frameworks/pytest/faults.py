"""The faults of a stage's workers that no test explains: at their start, between tests, and at their exit."""

from collections.abc import Collection

from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.pytest.plugin.messages import Warnings
from rocm_ci.gpus.load import out_of_memory_kills
from rocm_ci.journal.records import Attempt
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.executor import record_failed_start
from rocm_ci.runner.selection import Unlisted


class Faults:
    def __init__(self, context: StageContext) -> None:
        self.unimportable: dict[str, Unlisted] = {}  # By path: files that ended a worker as it imported them.
        self.warnings: list[Warnings] = []
        self._context = context
        self._listed = False
        self._at_start: dict[str, tuple[Attempt, str]] = {}  # By message.
        self._memory_kills = out_of_memory_kills(context.host.files)

    def is_new_memory_kill(self) -> bool:
        new = out_of_memory_kills(self._context.host.files) > self._memory_kills
        self._memory_kills += new
        return new

    def failed_to_start(self, attempt: Attempt, log: str) -> None:
        self._at_start.setdefault(attempt.message, (attempt, log))

    def failed_to_import(self, entry: Unlisted) -> bool:
        """Takes in a file that ended a worker. Returns whether the next worker may well fail too."""
        if entry.path in self.unimportable:
            return False
        if not self._listed:
            self.unimportable[entry.path] = entry
        else:
            self.failed_to_start(entry.attempt, entry.log)
        return self._listed

    def left_out(self, left_out: Collection[str]) -> list[Unlisted]:
        """The files that the listing lacks. Any other was imported after all, and its tests will run."""
        for path in self.unimportable.keys() - set(left_out):
            entry = self.unimportable.pop(path)
            self.failed_to_start(entry.attempt, entry.log)
        self._listed = True
        return list(self.unimportable.values())

    def record(self) -> None:
        journal = self._context.journal
        if not self._listed:
            known = [
                *self._at_start.values(),
                *((one.attempt, one.log) for one in self.unimportable.values()),
            ]
            attempt, log = known[0] if known else (Attempt("error", message="No worker was left."), "")
            raise UnsoundError(f"pytest could not start. {attempt.message}", log)
        for attempt, log in self._at_start.values():
            record_failed_start(journal, attempt.devices, attempt.message, log)
        if counts := self.warnings:  # Every worker collects, so those warnings count once.
            total = max(one.in_collection for one in counts) + sum(one.in_tests for one in counts)
            if total > counts[-1].limit:
                journal.problem(
                    "exit-status", f"There were {total} warnings, over --max-warnings={counts[-1].limit}."
                )


def last_error(output: str) -> str:
    """The line that says why pytest gave up, to end a sentence with."""
    lines = [line.strip() for line in output.splitlines() if "usage:" not in line]
    errors = [
        line for line in lines if line.startswith(("E ", "ERROR: ", "Exit: ")) or "error: " in line.lower()
    ]
    return f": {errors[-1].removeprefix('E ').strip()}" if errors else ""
