"""Keeps Bazel's local tests inside the stage's leases."""

import json
import os
import re
import shlex
import shutil
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rocm_ci.environments.shell import write_program
from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.bazel import pin
from rocm_ci.gpus.leases import SHARING, Lease, lease_environment
from rocm_ci.plan import Stage
from rocm_ci.processes.process import Leftovers
from rocm_ci.runner.context import StageContext
from rocm_ci.terms import HIP, ROCR, VISIBILITY
from rocm_ci.text import read_log

# Stands for $ROCM_CI_TEST_DIR in the tests' variables until a test starts, and has a folder of its own.
# It is relative, so that under a user's own --run_under nothing is written outside Bazel's folders.
TEST_DIR = "rocm-ci-test-dir"

_RC_LINE = re.compile(r"\s*(?:common|always|build|test)(?::(\S+))?\s(.*)")
_RC_IMPORT = re.compile(r"\s*(?:try-)?import\s+(.*\S)")
_WORKSPACE_FILES = ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel", "REPO.bazel")


def whole_lease(leases: Sequence[Lease]) -> Lease:
    """What Bazel itself may use, and so what a user's own --run_under shares out."""
    devices = tuple(dict.fromkeys(device for lease in leases for device in lease.devices))
    return Lease(
        devices,
        frozenset().union(*(lease.cards for lease in leases)),
        fenced=leases[0].fenced,
        pin=leases[0].pin,
    )


def visibility_options(env: Mapping[str, str]) -> list[str]:
    return [f"--test_env={name}" for name in (ROCR, HIP) if name in env]


def bounding_options(context: StageContext, env: Mapping[str, str]) -> list[str]:
    """What can be done under the user's own --run_under, which may put every test on one GPU."""
    context.journal.note(
        f"The stage {context.stage.name} has a --run_under of its own, so rocm-ci does not give each test a "
        f"lease. It runs at most {len(context.leases)} at once, and each sees all of the stage's GPUs."
    )
    shared = SHARING if len(context.leases) > 1 and context.leases[0].devices else {}
    variables = (name if name in env else f"{name}={value}" for name, value in shared.items())
    return [f"--local_test_jobs={len(context.leases)}", *(f"--test_env={one}" for one in variables)]


def pinning_options(context: StageContext, leftovers: Leftovers) -> list[str]:
    """Writes the slots, and gives options that pin tests. Like runs get one path: it is in cache keys."""
    slots = [json.dumps(_slot(context, lease)) for lease in context.leases]
    checksum = zlib.crc32(
        repr((context.plan.mode, context.stage.name, context.journal.execution.arch, slots)).encode()
    )
    folder = context.directory / f".rocm-ci-slots-{checksum:08x}"
    python = Path(os.path.realpath(sys.executable))
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        leftovers.add(folder)
        for number, slot in enumerate(slots):
            (folder / f"slot-{number:04}.json").write_text(slot)
        script = shutil.copyfile(pin.__file__, folder / "pin.py")
        write_program(
            folder / "pin", f'#!/bin/sh\nexec {shlex.join([str(python), "-I", "-S", str(script)])} "$@"\n'
        )
    except OSError as error:
        raise UnsoundError(f"cannot write the GPU slots to {folder}: {error.strerror}.") from error
    # The sandbox has a /tmp of its own.
    hidden = [path for path in (folder, python.parent.parent) if path.is_relative_to("/tmp")]
    return [
        f"--run_under={shlex.quote(str(folder / 'pin'))}",
        f"--local_test_jobs={len(slots)}",
        *(f"--sandbox_add_mount_pair={path}" for path in hidden),
    ]


def _slot(context: StageContext, lease: Lease) -> dict[str, object]:
    added = lease_environment(context.host, lease, {})
    return {
        "gpus": ",".join(map(str, lease.devices)),
        "unset": list(VISIBILITY) if added.keys() & VISIBILITY else [],
        "set": {name: value for name, value in added.items() if name in VISIBILITY},
        "defaults": {name: value for name, value in added.items() if name not in VISIBILITY},
        "test_dir": TEST_DIR,
        "sanitized": context.project.sanitized,
    }


def brings_run_under(stage: Stage, env: Mapping[str, str], here: Path) -> bool:
    """Whether the user has a --run_under, even in an rc file or a wrapper. Ours would replace it."""
    given = " ".join((*stage.bazel.command, *stage.bazel.startup, *stage.args, _wrapper_text(stage, here)))
    by_config: dict[str | None, str] = {None: given}
    for line in _rc_lines(stage, env, here):
        if found := _RC_LINE.match(line):
            by_config[found[1]] = f"{by_config.get(found[1], '')} {found[2]}"
    waiting: list[str | None] = [None]
    while waiting:
        options = by_config.pop(waiting.pop(), "")
        if "--run_under" in options:
            return True
        waiting += re.findall(r"--config[= ]+['\"]?([\w.-]+)", options)
    return False


def _wrapper_text(stage: Stage, here: Path) -> str:
    texts = (_read(here / word) for word in stage.bazel.command)
    return " ".join(_without_comments(text) for text in texts if text.startswith("#!"))


def _rc_lines(stage: Stage, env: Mapping[str, str], here: Path) -> Iterator[str]:
    roots = (
        folder
        for folder in (here, *here.parents)
        if any((folder / name).is_file() for name in _WORKSPACE_FILES)
    )
    workspace = next(roots, here)
    startup = "\n".join((*stage.bazel.command, *stage.bazel.startup))
    waiting = [Path("/etc/bazel.bazelrc"), workspace / ".bazelrc", Path(env.get("HOME", "/"), ".bazelrc")]
    waiting += map(Path, re.findall(r"--bazelrc[=\n](.+)", startup))
    seen = set()
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen.add(path)
            for line in _without_comments(_read(here / path)).replace("\\\n", " ").splitlines():
                if found := _RC_IMPORT.match(line):
                    waiting.append(Path(found[1].strip("'\"").replace("%workspace%", str(workspace))))
                yield line


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def _read(path: Path) -> str:
    with suppress(OSError):
        return read_log(path)
    return ""
