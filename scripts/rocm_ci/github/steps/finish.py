"""The finish and clean steps, which end a job however it went and leave the runner fit for the next."""

import os
import shutil
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from glob import glob
from pathlib import Path

from rocm_ci.errors import UnsoundError
from rocm_ci.github import checkout
from rocm_ci.github.artifacts import HISTORY_CACHE, WHEELS_CACHE
from rocm_ci.github.log import choose_display
from rocm_ci.github.step import Step, set_outputs
from rocm_ci.journal.folder import claim, is_being_written, is_result_folder
from rocm_ci.journal.reader import read_executions

GRACE_SECONDS = 30.0  # A cancelled job has five minutes in all, and must still upload.


def finish(step: Step) -> None:
    folders = sorted(step.results.glob("*"))
    if folders:  # Before all else, so that whatever there is gets uploaded.
        set_outputs({"artifact": folders[0].name, "path": step.results})
    for folder in folders:
        if not end_supervisor(folder):
            raise UnsoundError(
                "The rocm-ci process of this job cannot be ended. Its journal is uploaded as it stands."
            )
        if is_result_folder(folder) and not step.concluded(folder).exists():
            from rocm_ci.jobs.conclude import conclude  # Slow to load, and seldom needed.
            from rocm_ci.report.console import final_summary

            with claim(folder, keep=True):
                choose_display().say(final_summary(conclude(folder)))


def end_supervisor(folder: Path, grace: float = GRACE_SECONDS) -> bool:
    """Ends the process that still writes to a folder, and returns whether the folder is now free."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        give_up, sent = time.monotonic() + grace, False
        while is_being_written(folder) and time.monotonic() < give_up:
            sent = sent or _signal_writer(folder, number)  # Its first record may be yet to come.
            time.sleep(0.1)
    return not is_being_written(folder)


def _signal_writer(folder: Path, number: signal.Signals) -> bool:
    """Signals the last execution if it has the folder open: a rerun's journal holds other machines' pids."""
    jobs = read_executions(folder) if is_result_folder(folder) else []
    if jobs and (pid := jobs[-1].pid):
        for descriptor in glob(f"/proc/{pid}/fd/*"):  # noqa: PTH207 (Path's raises if the process ends.)
            with suppress(OSError):
                if folder.samefile(descriptor):
                    os.kill(pid, number)
                    return True
    return False


def clean(step: Step) -> None:
    temporary = step.home.parent
    runner = temporary.stat()  # The runner made it, outside any container.
    for folder in (step.workspace / HISTORY_CACHE, step.workspace / WHEELS_CACHE, step.home):
        shutil.rmtree(folder, ignore_errors=True)
    if os.geteuid() == 0 and runner.st_uid != 0:
        # The runner cannot delete what root wrote, in the checkout or above it.
        folders = [step.workspace, temporary]
        if os.environ.get("RUNNER_WORKSPACE") == str(step.workspace.parent):
            folders[0] = step.workspace.parent
        if checkout.in_container():
            folders.append(checkout.CONTAINER_HOME)
        give_back(folders, runner.st_uid, runner.st_gid)


def give_back(folders: Iterable[Path], user: int, group: int) -> None:
    """Gives root's files to the runner's user. It follows no link, and enters no mounted volume."""
    mounts = _mount_points()
    for top in folders:
        for folder, inner, files in os.walk(top.resolve()):
            for name in [".", *inner, *files]:
                path = Path(folder, name)
                with suppress(FileNotFoundError):
                    if name != "." and str(path) in mounts:
                        continue
                    if path.lstat().st_uid == 0:
                        os.lchown(path, user, group)
            inner[:] = [name for name in inner if str(Path(folder, name)) not in mounts]


def _mount_points() -> set[str]:
    """All mount points. A bind mount may be on the same device, so `ismount` would miss it."""
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {os.fsdecode(line.split()[4].decode("unicode_escape").encode("latin-1")) for line in lines}
