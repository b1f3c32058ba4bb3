"""Writes the commands that run one test again as its job ran it, and that explain it."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

from rocm_ci.journal.model import Job, Results, TestResult
from rocm_ci.plan import DEFAULT_RESULTS, JobPlan, Stage, artifact_prefix
from rocm_ci.settings.values import parse_lines

OUT = "rocm-ci-reproduce"
_TEST = "{test}"


class Template(NamedTuple):
    """What the commands for one stage's tests have in common: all but the id."""

    before: str
    after: str
    takes_list: bool  # Its `--test` reads lines or JSON, as the workflow's input does.
    takes_target: bool

    def argument(self, test: TestResult) -> str:
        name = test.id.partition("::")[0] if self.takes_target else test.id
        if self.takes_list and not _reads_as_itself(name):
            name = json.dumps([name])
        return f"{'=' if name.startswith('-') else ' '}{_quote(name)}"


def reproduce(test: TestResult) -> str:
    """The command that runs a test again. Empty for a test that another tool ran."""
    found = None if test.kind == "stage" else template(test.job, test.stage)
    return f"{found.before}{found.argument(test)}{found.after}" if found else ""


def template(job: Job, stage_name: str) -> Template | None:
    stage = next((stage for stage in job.stages if stage.name == stage_name and stage.reproduce), None)
    if stage is None or _TEST not in stage.reproduce:
        return None
    words, first = stage.reproduce, job.first
    place = words.index(_TEST)
    before = " ".join(map(_quote, (*words[:2], *first.flags, *words[2:place])))
    if first.image and first.container_options is not None:
        before = f"{_in_container(first.image, first.container_options)} {before}"
    after = "".join(f" {_quote(word)}" for word in words[place + 1 :])
    return Template(before, after, words[1] == "run", stage.traits.has_targets)


def _in_container(image: str, options: tuple[str, ...]) -> str:
    """As on GitHub, the image's own entry point is left out."""
    given = "".join(f" {_quote(option)}" for option in options)
    return f'docker run --rm{given} -v "$PWD:/src" -w /src --entrypoint "" {_quote(image)}'


def suggests_pollution(test: TestResult) -> bool:
    """Whether its retries suggest that an earlier test broke it, which `explain` can find."""
    return bool(test.finding and test.finding.kind == "passed in a fresh process")


def from_here(path: Path) -> str:
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _on_results(command: str, results: Results) -> str:
    """A command on these results. Those of a workflow must first be fetched."""
    last = max(results.executions, key=lambda one: (one.serial, one.id.attempt))
    if last.serial:
        name = f"{artifact_prefix(last.id.name)}report-{last.id.attempt}"
        folder = f"rocm-ci-results-{last.serial}"
        return (
            f"(test -d {folder} || gh run download {last.serial} -n {_quote(name)} -D {folder}) && "
            f"rocm-ci {command} {folder}"
        )
    folder = from_here(results.folder)
    if folder == DEFAULT_RESULTS:
        return f"rocm-ci {command}"
    return f"rocm-ci {command} {_quote('./' * folder.startswith('-') + folder, one_line=True)}"


def _choosing(test: TestResult, results: Results) -> str:
    flags = f" --test{'=' if test.id.startswith('-') else ' '}{_quote(test.id, one_line=True)}"
    if len({job.id.mode for job in results.jobs if job.id.stages}) > 1:
        flags += f" --mode={_quote(test.mode)}"
    return flags


def explain_command(test: TestResult, results: Results, good: str | None = None) -> str:
    """The command that experiments on a test, and with `good` looks for its first bad commit."""
    command = _on_results("explain", results) + _choosing(test, results)
    return f"{command} --good {_quote(good, one_line=True)}" if good else command


def next_command(test: TestResult, results: Results) -> tuple[str, str] | None:
    """The one thing to do about a red test, and its command."""
    if not test.job.first.plan:
        return None
    if test.job.first.serial:  # The reader has no result folder, and perhaps no environment.
        return (
            ("Run it again", command) if test.outcome != "not-run" and (command := reproduce(test)) else None
        )
    if test.outcome == "not-run":
        return "Run the rest", _on_results("rerun", results)
    if suggests_pollution(test):
        return "Find out why", explain_command(test, results)
    return "Debug it", _on_results("debug", results) + _choosing(test, results)


def _reads_as_itself(name: str) -> bool:
    try:
        return name.isprintable() and parse_lines(name) == (name,)
    except ValueError:
        return False


def _quote(word: str, one_line: bool = False) -> str:
    """Quotes for a shell. What a report could not show as it is, is written as Bash's escapes."""
    if (word if one_line else word.replace("\n", "")).isprintable() and not (one_line and "  " in word):
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape" if _is_from_bytes(word) else "replace")
    plain = (chr(byte) if 32 < byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in data)
    return f"$'{''.join(plain)}'"


def _is_from_bytes(word: str) -> bool:
    return not any("\ud800" <= letter < "\udc80" or "\udcff" < letter <= "\udfff" for letter in word)


def reproduce_command(plan: JobPlan, stage: Stage, results: Path) -> tuple[str, ...]:
    """A stage's command line, less `Execution.flags`. It writes to another folder than `results`."""
    python = ("--python", plan.interpreter) if plan.interpreter else ()
    ending = ("--out", f"{OUT}-again" if results.name == OUT else OUT, "--test", _TEST)
    if not plan.standalone:
        return ("rocm-ci", "run", *python, "--mode", plan.mode, "--stage", stage.name, *ending)
    flags = [*python]
    if stage.gpus != 1:
        flags += ["--gpus", str(stage.gpus)]
    for flag, seconds in (("--timeout", stage.timeout), ("--import-timeout", stage.import_timeout)):
        if seconds is not None:
            flags += [flag, f"{seconds:g}"]
    if not plan.check_gpu_use:
        flags.append("--no-check-gpu-use")
    return ("rocm-ci", "test", *flags, *ending, *(("--", *stage.args) if stage.args else ()))
