"""Bazel's `--run_under`: holds one of the stage's slots, by file lock, while a test runs.

It is copied beside the slots and runs inside Bazel's sandbox, so it imports only the standard library.
"""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

GPUS_MARK = "rocm-ci: this test holds GPU "
DIED_MARK = "rocm-ci: the test died of signal "
_ADDR_NO_RANDOMIZE = 0x40000


def _take_slot(folder: Path) -> Any:
    """Waits for a free slot and locks it, for as long as this process lasts, however it ends."""
    slots = {path: os.open(path, os.O_RDONLY) for path in sorted(folder.glob("slot-*.json"))}
    if not slots:
        sys.exit(f"rocm-ci: there are no GPU slots in {folder}")
    while True:
        for path, descriptor in slots.items():
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            return json.loads(path.read_text())
        time.sleep(0.05)


def main(command: list[str]) -> int:
    slot = _take_slot(Path(__file__).parent)
    # Not os.environ, to which Python adds a locale of its own choice.
    entries = (
        os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    env = {name: value for name, _, value in entries if name and name not in slot["unset"]}
    env = {**slot["defaults"], **env, **slot["set"]}
    if files := env.get("TEST_UNDECLARED_OUTPUTS_DIR"):
        env = {name: value.replace(slot["test_dir"], files) for name, value in env.items()}
        env["ROCM_CI_TEST_DIR"] = files
    if slot["gpus"]:
        print(GPUS_MARK + slot["gpus"], flush=True)
    if slot["sanitized"]:
        ctypes.CDLL(None).personality(_ADDR_NO_RANDOMIZE)
    # At its time limit Bazel signals the whole group, and the test may still want to write its XML.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = subprocess.call(command, env=env)
    if status < 0:
        print(f"\n{DIED_MARK}{-status}", flush=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
