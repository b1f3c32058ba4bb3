"""Ends a supervisor that outlived its step. Cancelling a job sends no signal into its container."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from rocm_ci.results.folder import is_being_written, is_result_folder
from rocm_ci.results.reader import read_jobs

GRACE_SECONDS = 30.0  # A cancelled job has five minutes in all, and must still upload.


def end_supervisor(folder: Path, grace: float = GRACE_SECONDS) -> bool:
    """Whether the folder is now free."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        give_up, sent = time.monotonic() + grace, False
        while is_being_written(folder) and time.monotonic() < give_up:
            sent = sent or _signal_writer(folder, number)  # Its first record may be yet to come.
            time.sleep(0.1)
    return not is_being_written(folder)


def _signal_writer(folder: Path, number: signal.Signals) -> bool:
    jobs = read_jobs(folder) if is_result_folder(folder) else []
    if not (jobs and jobs[-1].pid and _has_open(jobs[-1].pid, folder)):
        return False
    with suppress(ProcessLookupError):
        os.kill(jobs[-1].pid, number)
    return True


def _has_open(pid: int, folder: Path) -> bool:
    """A rerun's journal begins with other machines' executions, whose pids mean nothing here."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.samefile(folder):
                    return True
    return False
