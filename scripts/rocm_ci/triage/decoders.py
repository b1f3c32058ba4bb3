"""Runs the rules' decoders on what failed tests left behind. Only a test job may call this.

The text is stored beside the kept file, so that no later report needs to run a command.
"""

import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_ci.config.rules import leaves
from rocm_ci.errors import UnsoundError
from rocm_ci.processes.commands import bash, run_command
from rocm_ci.processes.stop import Stop
from rocm_ci.results.journal import Journal
from rocm_ci.results.logs import FILE_LIMIT, FILES_BUDGET
from rocm_ci.results.model import Results
from rocm_ci.results.reader import read_results
from rocm_ci.text import read_log
from rocm_ci.triage.evidence import Evidence, decoded_path

FILE_SECONDS = 60.0
TOTAL_SECONDS = 600.0
OUTPUT_LIMIT = 2**30  # On disk, before it is cut to its head and tail.


def run_decoders(journal: Journal, *, env: Mapping[str, str], stop: Stop) -> None:
    readers = {
        (file["name"], file["decoder"])
        for rule in journal.execution.rules
        for key, file in leaves(rule["when"])
        if key == "file" and file["decoder"]
    }
    if not readers:
        return
    ends, room, failed = time.monotonic() + TOTAL_SECONDS, FILES_BUDGET, set()
    for file, decoder in _undecoded(read_results(journal.folder), sorted(readers)):
        if stop.reason or time.monotonic() > ends or room <= 0:
            journal.notice("Not every kept file was decoded: the time or the space for that ran out.")
            return
        with tempfile.TemporaryDirectory(prefix="rocm-ci-decoder-") as scratch:
            output = Path(scratch, "text")
            opening = f"ulimit -f {OUTPUT_LIMIT // 1024} || true\nexec > {shlex.quote(str(output))}"
            argv = [*bash(f"{opening}\n{_with_input(decoder)}"), "decoder", str(file)]
            done = run_command(
                argv, env=dict(env), stop=stop, limit=FILE_SECONDS, cwd=Path(journal.execution.directory)
            )
            if done.ok:
                room -= _store(decoded_path(file, decoder), journal.scrub(read_log(output, FILE_LIMIT)))
            elif decoder not in failed and not done.stopped:
                failed.add(decoder)
                journal.problem(
                    f"The decoder `{decoder}` {done.ending} on {file.name}.", "warning", done.output
                )


def _with_input(decoder: str) -> str:
    """The decoder's command for a file. A test named the file, so it is an argument and never code."""
    if "{}" not in decoder:
        return f'exec < "$1"\n{decoder}'
    return decoder.replace('"{}"', "{}").replace("'{}'", "{}").replace("{}", '"$1"')


def _undecoded(results: Results, readers: list[tuple[str, str]]) -> Iterator[tuple[Path, str]]:
    for test in results.tests:
        if test.red and test.attempts:
            evidence = Evidence(results.folder, test)
            for name, decoder in readers:
                file = evidence.last_file(name)
                if file and file.exists() and not decoded_path(file, decoder).exists():
                    yield file, decoder


def _store(path: Path, text: str) -> int:
    try:
        return path.write_bytes(text.encode())
    except OSError as error:
        path.unlink(missing_ok=True)
        raise UnsoundError(f"cannot write {path}: {error.strerror}. Free some space.") from error
