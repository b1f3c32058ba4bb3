"""The commands that work on results: `report`, `triage`, `explain` and `debug`."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from rocm_ci.cli.flags import (
    DEFAULT_OUT,
    add_no_build,
    add_option,
    add_results,
    add_verbose,
    add_verdict_flags,
    verdict_settings,
)
from rocm_ci.config.rules import load_rules
from rocm_ci.environments.prepare import scrubber
from rocm_ci.errors import ExitCode, UnsoundError, UsageError
from rocm_ci.github.log import choose_display
from rocm_ci.jobs import debug as debugging
from rocm_ci.jobs import explain as jobs
from rocm_ci.jobs.combine import combine, load_baseline, result_folder_at
from rocm_ci.jobs.log_folders import read_log_folders
from rocm_ci.journal.folder import is_result_folder
from rocm_ci.journal.history import History
from rocm_ci.journal.model import Results
from rocm_ci.journal.reader import read_results
from rocm_ci.processes.parallel import usable_processes
from rocm_ci.report import console, data
from rocm_ci.report.live import PlainDisplay
from rocm_ci.report.model import Report
from rocm_ci.settings.values import parse_arguments, parse_count, parse_duration
from rocm_ci.verdict.judge import judge


def report_flags(parser: argparse.ArgumentParser) -> None:
    about = "a result folder (finished or not), a JUnit file, a crashed_tests.jsonl, or a folder of them"
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=about)
    add_option(parser, "--baseline RESULTS", "earlier results to compare with", Path)
    add_option(parser, "--history F", "an earlier result folder's history.json", Path)
    add_verdict_flags(parser)
    add_verbose(parser)
    add_option(parser, "--out D", f"default: a lone result folder itself, else {DEFAULT_OUT}", Path)


def report(args: argparse.Namespace) -> int:
    lone = len(args.paths) == 1 and result_folder_at(args.paths[0])
    baseline = load_baseline(args.baseline) if args.baseline else None
    history = History.load(args.history) if args.history else None
    display = choose_display()
    if history and history.error:
        display.say(f"The history is left out: {history.error}.")
    whole = combine(args.paths, args.out or lone or DEFAULT_OUT, baseline, history, verdict_settings(args))
    display.say(console.final_summary(whole, args.verbose))
    return ExitCode.of(whole.status)


def triage_flags(parser: argparse.ArgumentParser) -> None:
    about = "a result folder, or a folder of log folders in which error.txt or CRASH_MARKER marks a failure"
    parser.add_argument("path", type=Path, metavar="PATH", help=about)
    add_option(parser, "--rules F", "known issues, in place of those that the run had", Path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    about = "processes that read logs (default: %(default)s)"
    add_option(parser, "-j --jobs N", about, partial(parse_count, least=1), default=usable_processes())


def triage(args: argparse.Namespace) -> int:
    report = Report.of(judge(_read(args.path, args.rules, args.jobs), args.jobs))
    failing = sum(len(cause.tests) for cause in report.causes)
    skipped = report.totals["skipped"]
    passing = len(report.tests) - failing - skipped
    if args.json:
        # Spelled so, a test's `##[` is no command to a CI runner that reads this, and the same to a parser.
        print(json.dumps(_as_json(report, passing, failing), indent=1).replace("##[", "#\\u0023["))
    else:
        choose_display().say(console.triage_summary(report, passing, failing))
    return ExitCode.of(report.status)


def _read(path: Path, rules_file: Path | None, processes: int) -> Results:
    rules = load_rules(rules_file) if rules_file else None
    if not is_result_folder(path):
        return read_log_folders(path, rules or [], processes)
    results = read_results(path)
    for execution in results.executions:
        execution.rules = execution.rules if rules is None else rules
    return results


def _as_json(report: Report, passing: int, failing: int) -> dict[str, Any]:
    return {
        "passing": passing,
        "failing": failing,
        "skipped": report.totals["skipped"],
        "causes": [
            {**data.cause_summary(cause), "tests": [test.id for test in cause.tests]}
            for cause in report.causes
        ],
        **data.rule_upkeep(report),
        "problems": [
            {"message": problem.message, "code": problem.code, "red": problem.red}
            for problem in report.problems
        ],
        "caveats": report.warning_lines,
    }


def explain_flags(parser: argparse.ArgumentParser) -> None:
    option = partial(add_option, parser)
    add_results(parser)
    add_no_build(parser)
    option("--test ID", "a red or flaky test", required=True)
    option("--mode M", "where it failed in several (default: the first)")
    option("--stage S", "the stage, where the test is in several")
    option("--good COMMIT", "a commit at which it passed, to find the first bad one")
    option(
        "--budget S",
        "the time for all experiments (default: 3600; 0 is no limit)",
        parse_duration,
        default=3600,
    )
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def explain(args: argparse.Namespace) -> int:
    subject = jobs.choose(args.results, args.test, args.mode, args.stage)
    answer = jobs.explain(
        subject, Path.cwd(), args.good, args.budget, PlainDisplay(sys.stderr, scrubber()), args.no_build
    )
    if args.json:
        print(json.dumps(vars(answer) | {"culprits": [name for name, _ in answer.culprits]}))
    else:
        PlainDisplay(sys.stdout, scrubber()).say(answer.in_words())
    if answer.unfinished:
        raise UnsoundError(scrubber()(answer.unfinished))
    return ExitCode.GREEN


def debug_flags(parser: argparse.ArgumentParser) -> None:
    option = partial(add_option, parser)
    add_results(parser)
    option("--test ID", "any test of those results", required=True)
    option("--mode M", "where it ran in several (default: the first in which it failed)")
    option("--stage S", "the stage, where the test is in several")
    option(
        "--under COMMAND",
        'goes before the test\'s own process, such as "rocgdb --args"',
        parse_arguments,
        default=(),
    )
    parser.add_argument("--shell", action="store_true", help="give a shell in the test's environment instead")
    parser.add_argument("--pdb", action="store_true", help="stop in pytest's debugger where the test fails")
    add_no_build(parser)
    parser.epilog = "Arguments after -- go to the test's framework."


def debug(args: argparse.Namespace) -> int:
    question = debugging.choose(args.results, args.test, args.mode, args.stage)
    if args.pdb and not question.stage.traits.needs_pytest:
        raise UsageError(f'--pdb is for pytest, and {question.test.id} is not. Use --under "gdb --args".')
    further = [*["--pdb"] * args.pdb, *args.further]
    passed = debugging.debug(
        question, PlainDisplay(sys.stderr, scrubber()), args.under, further, args.shell, args.no_build
    )
    return ExitCode.GREEN if passed else ExitCode.RED
