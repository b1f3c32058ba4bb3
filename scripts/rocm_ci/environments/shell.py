"""Runs the commands that prepare a job in the project's folder, and words their failures."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_ci.display import Display
from rocm_ci.errors import ProblemCode, UnsoundError
from rocm_ci.processes.commands import Completed, Stop, run_command
from rocm_ci.text import Scrubber, one_line

QUESTION_LIMIT = 60.0
DECISIVE_LINES = 3
_ANSWER = "rocm-ci-answer:"
# `-c` puts the project's folder on the path, where a file may be named like a standard module.
_QUESTION = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json
{code}
print("\\n{mark}" + json.dumps(answer))
"""
# Most telling first: a compiler's or linker's own words, then a tool's summary of them.
_DECISIVE = (
    r"\S:\d+(:\d+)?: (fatal )?error\b|undefined reference to|^CMake Error|No space left on device",
    r"command not found|No matching distribution|^\s*[\w.]*(Error|Exception): ",
    r"(?i)\b(error|fatal)\b:|\*\*\* ",
)


def decisive_line(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    found = (line for pattern in _DECISIVE for line in lines if re.search(pattern, line[:1000]))
    return next(found, lines[-1] if lines else "")


@dataclass(frozen=True)
class Shell:
    display: Display
    stop: Stop
    scrub: Scrubber
    directory: Path

    def which(self, program: str | Path, env: Mapping[str, str]) -> str | None:
        return which(program, env, self.directory)

    def run(
        self, what: str, argv: Sequence[str], env: Mapping[str, str], code: ProblemCode = "cannot-run"
    ) -> None:
        """Shows the output as it comes. A failure ends the job."""
        done = self._start(what, argv, env, on_output=self.display.say)
        if done.ok:
            return
        log = self.scrub(done.output).rstrip()
        line = decisive_line(log)
        rest = log[log.find(line) :].splitlines()
        if len(rest) > DECISIVE_LINES:  # Reports quote a log's end, where a parallel build has only noise.
            log = "\n".join([log, "", "--- the first error, again ---", *rest[:DECISIVE_LINES]])
        raise UnsoundError(f"{what} failed ({done.ending}){line and ': '}{one_line(line)}", log, code)

    def output(self, argv: Sequence[str], env: Mapping[str, str]) -> str | None:
        """What a quick command prints; None if it fails."""
        done = self._start(argv[0], argv, env, limit=QUESTION_LIMIT)
        return done.output if done.ok else None

    def ask(self, python: str, code: str, env: Mapping[str, str], *arguments: str) -> Any:
        """The value that `code` gives to `answer` in another interpreter; None if it fails."""
        output = self.output([python, "-c", _QUESTION.format(code=code, mark=_ANSWER), *arguments], env)
        found = re.search(f"^{_ANSWER}(.*)", output or "", re.MULTILINE)
        return json.loads(found[1]) if found else None

    def _start(self, what: str, argv: Sequence[str], env: Mapping[str, str], **options: Any) -> Completed:
        done = run_command(list(argv), env=dict(env), stop=self.stop, cwd=self.directory, **options)
        if done.stopped:
            raise UnsoundError(f"The run was cut short during {what}: {self.stop.reason}", log=done.output)
        return done


def write_program(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


def which(program: str | Path, env: Mapping[str, str], directory: Path) -> str | None:
    """The program that a command of this name starts. Its path, and those in PATH, may be relative."""
    path = os.pathsep.join(str(directory / entry) for entry in os.get_exec_path(env))
    return shutil.which(directory / program if "/" in str(program) else program, path=path)
