"""The command that experiments on one failure: `explain`."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from rocm_ci.cli.flags import add_option
from rocm_ci.config.values import parse_duration
from rocm_ci.environments.secrets import scrubber
from rocm_ci.errors import ExitCode, UnsoundError
from rocm_ci.jobs import explain as jobs
from rocm_ci.report.live import PlainDisplay

_MEANINGS = {
    "reproducible": "it fails by itself, every time",
    "order": "it fails only after other tests",
    "flaky": "it fails only some of the time",
    "device": "it fails on one card, and passes on another",
    "not-reproduced": "no experiment brought the failure back",
}


def explain_flags(parser: argparse.ArgumentParser) -> None:
    option = partial(add_option, parser)
    parser.add_argument("results", metavar="RESULTS", type=Path, help="a result folder")
    option("--test ID", "a red or flaky test", required=True)
    option("--mode M", "where it failed in several (default: the first)")
    option("--stage S", "likewise")
    option("--good COMMIT", "one at which it passed, to find the first bad one")
    option("--budget S", "for all experiments (default: 3600; 0 is no limit)", parse_duration, default=3600)
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def explain(args: argparse.Namespace) -> int:
    subject = jobs.choose(args.results, args.test, args.mode, args.stage)
    answer = jobs.explain(subject, Path.cwd(), args.good, args.budget, PlainDisplay(sys.stderr, scrubber()))
    if args.json:
        print(json.dumps(vars(answer) | {"culprits": [name for name, _ in answer.culprits]}))
    else:
        PlainDisplay(sys.stdout, scrubber()).say(_in_words(answer))
    if answer.unfinished:
        raise UnsoundError(scrubber()(answer.unfinished))
    return ExitCode.GREEN


def _in_words(answer: jobs.Explanation) -> str:
    finding = f"{answer.finding}: {_MEANINGS[answer.finding]}" if answer.finding else "no finding"
    lines = [f"{answer.test}: {finding}", *answer.notes]
    lines += [f"Culprit: {name}" for name, _ in answer.culprits]
    lines += [f"Ruled out: {suspicion}" for suspicion in answer.ruled_out]
    if answer.commit:
        lines.append(f"First bad commit: {answer.commit}")
    if answer.serialised_log:
        lines += ["With kernels serialised, so that the stack shows the launch:", answer.serialised_log]
    if answer.command:
        lines += ["To see it fail, in the mode's environment:", f"  {answer.command}"]
    return "\n".join(lines)
