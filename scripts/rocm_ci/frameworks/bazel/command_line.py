"""Makes a Bazel stage's command line: the targets that it asks for, and the call of Bazel or a wrapper."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rocm_ci.environments.shell import Shell, which, write_program
from rocm_ci.errors import UnsoundError
from rocm_ci.frameworks.bazel.events import Events
from rocm_ci.journal.names import plain_label
from rocm_ci.plan import Stage
from rocm_ci.processes.commands import bash
from rocm_ci.runner.context import StageContext
from rocm_ci.text import decode, decode_saved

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
    for path, text_of in lists:
        try:
            lines = text_of(path.read_bytes()).splitlines()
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
