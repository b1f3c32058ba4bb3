"""Makes the command line of a Bazel stage, which may call the project's wrapper in place of Bazel."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rocm_ci.environments.shell import which, write_program
from rocm_ci.runner.context import StageContext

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
