"""What goes wrong before a worker is ready: files that crash on import, and conftests that do."""

import os

from rocm_ci.errors import UnsoundError
from rocm_ci.results.model import Attempt, Severity
from rocm_ci.runner.context import StageContext
from rocm_ci.signatures.matcher import match
from rocm_ci.stages.pytest.evidence import Evidence
from rocm_ci.stages.pytest.suite import Entry
from rocm_ci.stages.pytest.workers import Worker

_USAGE_ERROR = 4


class StartUp:
    def __init__(self, context: StageContext, evidence: Evidence) -> None:
        self.unimportable: dict[str, Entry] = {}  # By path.
        self._context = context
        self._evidence = evidence
        self._collected = False
        self._listed: set[str] = set()  # The collection's own errors.
        self._entries: dict[str, tuple[Entry, tuple[str, ...]]] = {}  # Every worker's, with its GPUs.
        self._faults: dict[str, tuple[Attempt, str]] = {}  # By message.

    def failed(self, worker: Worker) -> bool:
        """Takes in a worker that ended before it was ready. Returns whether starting again may well fail."""
        if not worker.importing:
            self._raise_if_misused(worker)
            attempt, log = self._evidence.ending(worker, "before any test, in a conftest or a plugin")
            if worker.broken or (not worker.overdue and not attempt.signal):
                attempt.message += _last_error(log)
            self._faults.setdefault(attempt.message, (attempt, log))
            return True
        path, name = worker.importing
        if path not in self.unimportable:
            name = name or os.path.relpath(path, self._context.directory)
            attempt, log = self._evidence.ending(worker, f"while importing {name}")
            attempt.phase = "import"
            if self._collected:
                self._faults.setdefault(attempt.message, (attempt, log))
                return True
            self.unimportable[path] = Entry(name, path, attempt, log)
        return False

    def _raise_if_misused(self, worker: Worker) -> None:
        if worker.link.process.status == _USAGE_ERROR and not worker.broken and not self._collected:
            self._context.facts.misused = True
            output = worker.link.output.text()
            raise UnsoundError(f"pytest refused its arguments{_last_error(output)}", output)

    def collected_by(self, lister: Worker) -> list[Entry]:
        """The files that the collection lacks. Any other was imported after all, and its tests will run."""
        self._collected = True
        for path in self.unimportable.keys() - lister.unimportable:
            entry = self.unimportable.pop(path)
            self._faults.setdefault(entry.attempt.message, (entry.attempt, entry.log))
        self._listed = {entry.id for entry in lister.errors}
        return [*self.unimportable.values(), *lister.entries]

    def ready(self, worker: Worker) -> None:
        self._entries |= {entry.id: (entry, worker.devices) for entry in worker.errors}

    def record(self) -> None:
        """Faults that other workers got past."""
        for entry, devices in self._entries.values():
            if entry.id not in self._listed:
                message = f"It could not collect {entry.id}: {entry.attempt.message}"
                self._faults[message] = (Attempt("error", devices=devices, message=message), entry.log)
        for attempt, log in self._faults.values():
            signature = match(log)
            # The card failed, not the project, and no test was on it.
            severity: Severity = "warning" if signature and signature.blame == "device" else "red"
            place = f" on GPU {','.join(attempt.devices)}" if attempt.devices else ""
            self._context.journal.problem(
                f"A worker{place} failed to start. {attempt.message}", severity, log
            )

    def error(self) -> UnsoundError:
        """Why no worker ever got as far as a collection."""
        known = [
            *self._faults.values(),
            *((entry.attempt, entry.log) for entry in self.unimportable.values()),
        ]
        attempt, log = known[0] if known else (Attempt("error", message="No worker was left."), "")
        return UnsoundError(f"pytest could not start. {attempt.message}", log)


def _last_error(output: str) -> str:
    lines = [line.strip() for line in output.splitlines()]
    errors = [
        line for line in lines if line.startswith(("E ", "ERROR: ", "Exit: ")) or "error: " in line.lower()
    ]
    errors = [line for line in errors if "usage:" not in line]
    return f": {errors[-1].removeprefix('E ').strip()}" if errors else ""
