"""Makes a Bazel stage's command line: its targets, the options that keep tests on leases, and a wrapper."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rocm_ci.environments.shell import Shell, which, write_program
from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.bazel import pin
from rocm_ci.frameworks.bazel.events import Events
from rocm_ci.gpus.leases import SHARING, Lease, lease_environment
from rocm_ci.journal.names import plain_label
from rocm_ci.plan import Stage
from rocm_ci.processes.commands import bash
from rocm_ci.processes.process import removing
from rocm_ci.runner.context import StageContext
from rocm_ci.terms import VISIBILITY
from rocm_ci.text import LOG_LIMIT, decode, decode_saved, read_log

# Options whose value, given as a word of its own, may look like a target.
_TAKE_A_VALUE = frozenset(
    f"--{name}"
    for name in (
        *("run_under", "platforms", "host_platform", "extra_toolchains", "extra_execution_platforms"),
        *("crosstool_top", "test_arg", "test_env", "test_filter", "action_env", "repo_env", "define"),
        *("remote_executor", "remote_cache", "bes_backend", "override_repository", "copt", "linkopt"),
        "target_pattern_file",
    )
)


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits options from target patterns. A mode's options follow the stage's targets, even after `--`."""
    options: list[str] = []
    patterns: list[str] = []
    previous = ""
    for word in arguments:
        if word != "--":
            (patterns if _is_pattern(word, previous) else options).append(word)
        previous = word
    return options, patterns


def _is_pattern(word: str, previous: str) -> bool:
    if previous in _TAKE_A_VALUE or word.startswith("--"):
        return False
    if word.lstrip("-").startswith(("//", "@", ":")) or word.endswith("..."):
        return True
    if word.startswith("-"):
        return ":" in word
    may_be_value = previous.startswith("-") and previous != "--" and "=" not in previous
    return not may_be_value or _is_pattern(previous, "") or (":" in word and "=" not in word)


def ignored(stage: Stage, env: dict[str, str], shell: Shell, scratch: Path) -> list[str]:
    """The patterns to leave out. In a list, a leading `-` is optional and `#` begins a comment."""
    lists = [(shell.directory / stage.bazel.ignore_file, decode_saved)] if stage.bazel.ignore_file else []
    if stage.bazel.ignore_command:
        lists.append((scratch / "ignored", decode))
        script = f"exec > {shlex.quote(str(lists[-1][0]))}; {stage.bazel.ignore_command}"
        shell.run(f"The ignore command of stage {stage.name}", bash(script), env)
    words = list(stage.exclude)
    for path, decoder in lists:
        try:
            lines = decoder(path.read_bytes()).splitlines()
        except OSError as error:
            raise UnsoundError(
                f"cannot read the ignore list {path}: {error.strerror}. Correct its path."
            ) from error
        except ValueError as error:
            raise UnsoundError(f"the ignore list {path} {error}") from error
        words += (word for line in lines for word in line.partition("#")[0].split())
    return [word.removeprefix("-") for word in words if word != "--"]


def label_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def narrow(listing: Events, only: Sequence[str]) -> list[str]:
    """What both the stage, of which `listing` tells, and the ids in `only` name."""
    wanted = [plain_label(label_of(name)) for name in only if name.startswith(("//", "@"))]
    named = [*wanted]
    for suite, members in listing.suites.items():
        named += members if covered(wanted, suite) else []
    listed = [label for label in listing.targets if covered(named, label)]
    left_out = [pattern for pattern in listing.patterns if pattern.startswith("-")]
    included = [pattern for pattern in listing.patterns if pattern not in left_out]
    # These go to Bazel as they are, so that it reports one that is misspelt or does not load.
    unlisted = [
        name
        for name in wanted
        if name not in map(plain_label, listed)
        and (listing.bad_patterns or any(_covers(pattern, name) for pattern in included))
    ]
    unlisted += [
        pattern
        for pattern in included
        if pattern.startswith(("//", "@"))
        and pattern not in (*listed, *unlisted)
        and covered(wanted, pattern)
    ]
    return [*unlisted, *left_out, *listed] if unlisted else listed


def covered(patterns: Sequence[str], label: str) -> bool:
    return any(pattern.startswith(("//", "@")) and _covers(pattern, label) for pattern in patterns)


def _covers(pattern: str, label: str) -> bool:
    pattern, label = plain_label(pattern), plain_label(label)
    if not pattern.startswith(("//", "@")):
        return True  # Relative to the working directory: only Bazel can tell.
    package, _, name = pattern.partition(":")
    own_package, _, own_name = label.partition(":")
    if package.endswith("..."):
        return f"{own_package}/".startswith(package.removesuffix("..."))
    default = package.rpartition("/")[2]
    return package == own_package and (name or default) in ("all", "*", "all-targets", own_name or default)


_NO_FILE = "--target_pattern_file="  # Bazel refuses a file beside patterns, and the last option wins.

# A wrapper leaves no place for start-up options if it says the verb, and may put options of its own after
# our `--`. So it finds this script on its PATH, which puts the words in order and calls the real Bazel.
_RELAY = """#!/usr/bin/env bash
relay={folder}
PATH=${{PATH//"$relay:"/}}
: > "$relay/called"
[[ " $* " == *" --build_event_json_file="{scratch}/* ]] || exec {name} {startup} "$@"
options=() targets=() past=
for word; do
  case $past$word in
    -- | past--) past=past ;;
    {ours}) ;;
    past//* | past-//* | past@* | past-@*) targets+=("$word") ;;
    past-[!-]*[:/]*) targets+=("$word") ;;
    *) options+=("$word") ;;
  esac
done
exec {name} {startup} "${{options[@]}}" {last} -- "${{targets[@]}}" {patterns}
"""


@contextmanager
def command(
    context: StageContext, env: dict[str, str], options: list[str], patterns: list[str], replaces: bool
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Gives the command and its environment. With `replaces`, no --target_pattern_file applies."""
    bazel = context.stage.bazel
    last = [_NO_FILE] if replaces else []
    verb = [] if bazel.wrapper_adds_verb else [*bazel.startup, "test"]
    argv = [*bazel.command, *verb, *options, *last, *(["--", *patterns] if patterns else [])]
    if verb and (bazel.command == ("bazel",) or not replaces):
        yield argv, env
        return
    startup = () if verb else bazel.startup
    folder = Path(tempfile.mkdtemp(dir=context.scratch))
    path = env.get("PATH", os.defpath)
    for name in ("bazel", "bazelisk"):
        if which(name, env, context.directory):
            script = _RELAY.format(
                name=name,
                folder=shlex.quote(str(folder)),
                scratch=shlex.quote(str(context.scratch)),
                startup=shlex.join(startup),
                ours="|".join(shlex.quote(f"past{pattern}") for pattern in patterns) or "--",
                last=shlex.join(last),
                patterns=shlex.join(patterns),
            )
            write_program(folder / name, script)
    yield argv, env | {"PATH": f"{folder}:{path}"}
    if startup and not (folder / "called").exists():
        context.journal.note(
            f"`startup` has no effect in stage {context.stage.name}, since its wrapper adds the verb and "
            "calls no `bazel` or `bazelisk` from PATH. Put those options in the wrapper."
        )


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


def bounding_options(context: StageContext, env: Mapping[str, str]) -> list[str]:
    """What can be done under the user's own --run_under, which may put every test on one GPU."""
    context.journal.note(
        f"The stage {context.stage.name} has a --run_under of its own, so rocm-ci does not give each test a "
        f"lease. It runs at most {len(context.leases)} at once, and each sees all of the stage's GPUs."
    )
    shared = SHARING if len(context.leases) > 1 and context.leases[0].devices else {}
    variables = (name if name in env else f"{name}={value}" for name, value in shared.items())
    return [f"--local_test_jobs={len(context.leases)}", *(f"--test_env={one}" for one in variables)]


def pinning_options(context: StageContext, leftovers: ExitStack) -> list[str]:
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
        leftovers.enter_context(removing(folder))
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
    texts = (text_of(here / word) for word in stage.bazel.command)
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
            for line in _without_comments(text_of(here / path)).replace("\\\n", " ").splitlines():
                if found := _RC_IMPORT.match(line):
                    waiting.append(Path(found[1].strip("'\"").replace("%workspace%", str(workspace))))
                yield line


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def text_of(path: Path | None, limit: int = LOG_LIMIT) -> str:
    """The text of a file that need not exist."""
    try:
        return read_log(path, limit) if path else ""
    except OSError:
        return ""
