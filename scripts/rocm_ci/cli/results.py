"""The commands that read results: `report` and `triage`."""

import argparse
import json
from pathlib import Path
from typing import Any

from rocm_ci.cli.flags import DEFAULT_OUT, add_gate_flags, add_option
from rocm_ci.config.rules import load_rules
from rocm_ci.errors import ExitCode
from rocm_ci.github.log import choose_display
from rocm_ci.jobs.combine import combine, result_folder_at
from rocm_ci.jobs.judge import judge, load_baseline, own_history
from rocm_ci.report import console, data
from rocm_ci.results.folder import is_result_folder
from rocm_ci.results.history import History
from rocm_ci.results.model import Results
from rocm_ci.results.reader import read_results
from rocm_ci.triage.changes import Gate
from rocm_ci.triage.log_folders import read_log_folders
from rocm_ci.triage.parallel import usable_processes
from rocm_ci.triage.report import Report


def report_flags(parser: argparse.ArgumentParser) -> None:
    about = "a result folder (finished or not), a JUnit file, a crashed_tests.jsonl, or a folder of them"
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=about)
    add_option(parser, "--baseline RESULTS", "earlier results to compare with", Path)
    add_option(parser, "--history F", "an earlier result folder's history.json", Path)
    add_gate_flags(parser)
    add_option(parser, "--out D", f"default: a lone result folder itself, else {DEFAULT_OUT}", Path)


def report(args: argparse.Namespace) -> int:
    lone = len(args.paths) == 1 and result_folder_at(args.paths[0])
    baseline = load_baseline(args.baseline) if args.baseline else None
    history = History.load(args.history) if args.history else None
    display = choose_display()
    if history and history.fault:
        display.say(f"The history is left out: {history.fault}.")
    whole = combine(
        args.paths, args.out or lone or DEFAULT_OUT, baseline, history, Gate(args.fail_on, args.max_new_skips)
    )
    display.say(console.final_summary(whole))
    return ExitCode.of(whole.verdict)


def triage_flags(parser: argparse.ArgumentParser) -> None:
    about = "a result folder, or a folder of log folders in which error.txt or CRASH_MARKER marks a failure"
    parser.add_argument("path", type=Path, metavar="PATH", help=about)
    add_option(parser, "--rules F", "known issues, in place of those that the run had", Path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    about = "processes that read logs (default: %(default)s)"
    add_option(parser, "-j --jobs N", about, _positive, default=usable_processes())


def triage(args: argparse.Namespace) -> int:
    history = own_history(args.path, Gate()) if is_result_folder(args.path) else None
    report = judge(_read(args.path, args.rules, args.jobs), history=history, processes=args.jobs)
    failing = sum(len(cause.tests) for cause in report.causes)
    skipped = report.totals["skipped"]
    passing = len(report.tests) - failing - skipped
    if args.json:
        # Spelled so, a test's `##[` is no command to a CI runner that reads this, and the same to a parser.
        print(json.dumps(_as_json(report, passing, failing), indent=1).replace("##[", "#\\u0023["))
    else:
        choose_display().say(console.triage_summary(report, passing, failing))
    return ExitCode.of(report.verdict)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a number of processes. Give 1 or more.")
    return int(text)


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
        "problems": [{"message": problem.message, "red": problem.red} for problem in report.problems],
        "caveats": report.caveats,
    }
