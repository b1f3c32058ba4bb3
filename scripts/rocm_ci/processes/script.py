"""A user's shell script, run so that we can tell afterwards whether a failure kept it from its end."""

import re
import shlex
from pathlib import Path

from rocm_ci.processes.commands import bash
from rocm_ci.text import decode

_SEPARATOR = re.compile(r"\n|;|&&|\|[|&]?")
_ONLY_CLOSES = re.compile(r"""(?:(?:^|\s)#[^\n'"]*|\n\s*#.*|[\s;]|(?<=[\s;])(?:fi|\}))\Z""")
_SPELLING = re.compile(r"[\s\\]|1(?=>)")  # bash prints a command back in its own way.


class Script:
    def __init__(self, text: str, trace: Path) -> None:
        """Takes the file in which to note each command. A script of one command needs none."""
        self._text = text
        self._body = text.replace("\\\n", " ")
        while closing := _ONLY_CLOSES.search(self._body):
            self._body = self._body[: closing.start()]
        self._trace = trace if _SEPARATOR.search(self._body) else None

    def argv(self) -> list[str]:
        if not self._trace:
            return bash(self._text)
        self._trace.write_bytes(b"")
        # `$_` goes last, and so keeps its value. The trap shares the first line, so line numbers stay true.
        note = f"""printf '%s\\0%.0s' "$BASH_COMMAND" "$_" >> {shlex.quote(str(self._trace))}"""
        return bash(f"trap {shlex.quote(note)} DEBUG; {self._text}")

    def stopped_early(self) -> bool:
        """Whether its last command never began. Where that is unknown, as in a loop, it counts as so."""
        if not self._trace:
            return False
        begun = [_plain(command) for command in decode(self._trace.read_bytes()).split("\0")[:-1]] or [""]
        written = [_plain(command) for command in _SEPARATOR.split(self._body)]
        last = begun[-1]
        is_last = sorted(last) == sorted(written[-1]) or (
            bool(_SEPARATOR.search(last)) and _plain(self._body).endswith(last)
        )
        functions = tuple(map("".join, re.findall(r"([\w-]+)\s*\(\s*\)|\bfunction\s+([\w-]+)", self._body)))
        return not is_last or last.startswith(("(", *functions)) or begun.count(last) < written.count(last)


def _plain(command: str) -> str:
    return _SPELLING.sub("", re.sub(r"^\s*(?:then|else|time|\{)\s", "", command))
