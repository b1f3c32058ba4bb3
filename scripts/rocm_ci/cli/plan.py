"""The commands that help to set a project up, and run no job: `plan`, `devices` and `init`."""

import argparse
import json
import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rocm_ci.cli.flags import add_event_flags, add_input_flags, add_option, inputs_from
from rocm_ci.config.choice import choose_modes
from rocm_ci.config.conditions import Choice, Conditions, Occasion
from rocm_ci.config.keys import json_schema
from rocm_ci.config.matrix import Matrix, MatrixJob, load_matrix
from rocm_ci.config.source import DEFAULT_CONFIG, Inputs
from rocm_ci.config.starter import starting_config, starting_workflow
from rocm_ci.errors import ExitCode, UsageError
from rocm_ci.git import ask_git
from rocm_ci.gpus.describe import SMI_SECONDS, describe, smi_commands
from rocm_ci.gpus.sysroot import HOSTS, VARIABLE
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.base_plan import base_named, changed_since
from rocm_ci.journal.history import History
from rocm_ci.plan import Stage
from rocm_ci.processes.commands import Stop, run_command
from rocm_ci.settings import yamlfile
from rocm_ci.settings.values import quoted
from rocm_ci.terms import MULTI_GPU_MARK
from rocm_ci.text import one_line, printable
from rocm_ci.verdict.left_out import in_full
from rocm_ci.words import count


def plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every job's resolved settings as JSON")
    parser.add_argument("--schema", action="store_true", help="print the config's JSON Schema, for editors")
    add_event_flags(parser)
    add_option(parser, "--base COMMIT", "choose by `paths`, for the files that differ from this commit")
    add_option(parser, "--history F", "a history.json, to tell how much GPU time the choice saves", Path)
    add_input_flags(parser)


def plan(args: argparse.Namespace) -> int:
    if args.schema:
        print(json_schema())
        return ExitCode.GREEN
    matrix, history = load_matrix(inputs_from(args)), History.load(args.history)
    conditions = matrix.conditions
    choice = choice_from(args, conditions)
    notes = [*matrix.notes, *conditions.idle_keys(), *choice.notes]
    if args.base and not conditions.goes_by_paths(args.event):
        notes.append("--base has no effect here, since it is for `paths` in a pull request or a merge queue.")
    if history.error:
        notes.append(f"The history is left out: {history.error}.")
    matrix = replace(matrix.without(history.with_times(choice.left_out)), notes=tuple(notes))
    matrix = matrix.with_images_from(os.environ)
    print(json.dumps(_as_json(matrix), indent=2) if args.json else printable(_as_text(matrix)))
    return ExitCode.GREEN


def choice_from(args: argparse.Namespace, conditions: Conditions) -> Choice:
    """What --event, --label and --base leave out."""
    directory, changed = conditions.source.directory, None
    base = base_named(directory, args.base) if args.base else None
    if base and conditions.goes_by_paths(args.event):
        changed = changed_since(directory, base)
    choice = conditions.choose(Occasion(args.event or "", args.label, changed))
    named = [label.lower() for label in conditions.labels]
    idle = [
        f"--label {label} has no effect, since {'no `when` names it' if args.event else 'it needs --event'}."
        for label in args.label
        if not args.event or label.lower() not in named
    ]
    return choice._replace(notes=(*choice.notes, *idle))


def _as_json(matrix: Matrix) -> dict[str, Any]:
    def entry(job: MatrixJob) -> dict[str, Any]:
        return {
            "mode": job.plan.mode,
            "runner": job.runner,
            "image": job.image,
            "container_options": job.container_options,
            "volumes": job.volumes,
            "timeout_minutes": job.timeout_minutes,
            "cache": job.cache and {"paths": job.cache.paths, "key_files": job.cache.key_files},
            "plan": job.plan.to_json(),
        }

    return {
        "working_directory": matrix.working_directory,
        "narrowed": matrix.narrowed,
        "notices": matrix.notes,
        "max_parallel": matrix.max_parallel,
        "left_out": list(map(asdict, matrix.left_out)),
        "builds": [{"key": job.key, **entry(job)} for job in matrix.builds],
        "jobs": [{"title": job.plan.job_id().title, "build": job.build, **entry(job)} for job in matrix.jobs],
    }


def _as_text(matrix: Matrix) -> str:
    builds = f" after {count(len(matrix.builds), 'build')}" if matrix.builds else ""
    limit = f", {matrix.max_parallel} at a time" * (matrix.max_parallel < len(matrix.jobs))
    jobs = f"{count(len(matrix.jobs), 'job')}{builds}{limit}"
    lines = [f"{matrix.config or 'No config, so the defaults'}: {jobs}"]
    if matrix.narrowed:
        lines.append("This leaves out tests that the config has.")
    for job in matrix.builds:
        lines += ["", f"build {job.key}", _where(job), f"  {one_line(job.plan.build)}"]
    for job in matrix.jobs:
        lines += ["", job.plan.job_id().title, _where(job), *map(_stage_line, job.plan.stages)]
    if matrix.left_out:
        lines += ["", *in_full(matrix.left_out)]
    if matrix.notes:
        lines += ["", *(f"Note: {note}" for note in matrix.notes)]
    return "\n".join(lines)


def _where(job: MatrixJob) -> str:
    plan = job.plan
    facts = [
        f"on {', '.join(job.runner)}",
        f"in {job.image}" if job.image else "no container",
        plan.python and f"Python {plan.python}",
        plan.sanitizer and f"{plan.sanitizer} sanitizer",
        job.build and f"wheels of build {job.build}",
        job.cache and f"caches {', '.join(job.cache.paths)}",
        plan.allow_failure and "allowed to fail",
    ]
    return f"  {'; '.join(fact for fact in facts if fact)}"


def _stage_line(stage: Stage) -> str:
    marked = {True: f"marked {MULTI_GPU_MARK}", False: f"not marked {MULTI_GPU_MARK}", None: ""}
    facts = [
        "all GPUs" if stage.gpus == "all" else f"{count(stage.gpus, 'GPU')} each" if stage.gpus else "no GPU",
        marked[stage.multi_gpu_marked],
        f"{len(stage.exclude):,} excluded" if stage.exclude else "",
        f"needs {', '.join(stage.needs)}" if stage.needs else "",
        f"in {stage.directory}" if stage.directory else "",
        "skipped with too few GPUs" if stage.skip_if_few_gpus and stage.gpus else "",
        f"after {one_line(stage.own_install, 100)}" if stage.own_install else "",
        "allowed to fail" if stage.may_fail else "",
    ]
    return f"  {stage.name}: {one_line(stage.command_line)}  [{'; '.join(fact for fact in facts if fact)}]"


def devices_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    parser.epilog = f"To simulate a host, set {VARIABLE} to a folder or to one of: {', '.join(HOSTS)}."


def devices(args: argparse.Namespace) -> int:
    host = discover(os.environ)
    if args.json:
        gpus = [
            {"index": gpu.index, "arch": gpu.arch, "card": gpu.card, "vram_bytes": gpu.vram_bytes}
            for gpu in host.gpus
        ]
        print(json.dumps({"gpus": gpus, "simulated": host.simulated}, indent=2))
        if not gpus:
            print(f"No GPU. {host.why_none}", file=sys.stderr)
        return ExitCode.GREEN
    print(printable(describe(host)), flush=True)
    for command in [] if host.simulated else smi_commands():
        with Stop(None) as stop:
            done = run_command(command, env=dict(os.environ), stop=stop, limit=SMI_SECONDS)
        ending = "" if done.ok else f" ({done.ending})"
        print(f"\n{' '.join(command)}{ending}\n{done.output.rstrip()}")
    return ExitCode.GREEN


WORKFLOW = Path(".github/workflows/rocm-ci.yml")


def init_flags(parser: argparse.ArgumentParser) -> None:
    about = "your organisation's copy of rocm-ci (default: beside this project's origin)"
    add_option(parser, "--repository OWNER/NAME", about, _parse_repository)


def init(args: argparse.Namespace) -> int:
    owner = re.search(r"[:/]([\w.-]+)/[\w.-]+/?$", ask_git(Path(), "remote", "get-url", "origin"), re.ASCII)
    repository = args.repository or f"{owner[1] if owner else 'org'}/rocm-ci"
    triggers = choose_modes(Inputs()).conditions.triggers if not yamlfile.find(WORKFLOW) else []
    workflow = starting_workflow(repository, _default_branch(), triggers)
    files = {WORKFLOW: workflow, DEFAULT_CONFIG: starting_config(Path())}
    existing = {path: found for path in files if (found := yamlfile.find(path))}
    if len(existing) == len(files):
        names = " and ".join(map(str, existing.values()))
        raise UsageError(f"{names} exist already. Edit them, or remove them to start again.")
    for path, text in files.items():
        if path not in existing:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        print(f"Kept {existing[path]}" if path in existing else f"Wrote {path}")
    if WORKFLOW not in existing:
        print(
            f"The workflow uses {repository}. GitHub lends your runners only to your own organisation's copy."
        )
    print("Next: check `runner` and `image` in the config, then try `rocm-ci plan` and `rocm-ci run`.")
    print("Results go to rocm-ci-results/ and rocm-ci-reproduce/, which belong in .gitignore.")
    return ExitCode.GREEN


def _parse_repository(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text, re.ASCII):
        raise ValueError(f"{quoted(text)} is not a repository. Write OWNER/NAME, such as my-org/rocm-ci.")
    return text


def _default_branch() -> str:
    """The default branch: the remote's, else the usual one that exists here, else the current one."""
    remote = ask_git(Path(), "symbolic-ref", "--short", "refs/remotes/origin/HEAD").removeprefix("origin/")
    usual = ask_git(Path(), "branch", "--list", "--format=%(refname:short)", "main", "master")
    return remote or usual.partition("\n")[0] or ask_git(Path(), "symbolic-ref", "--short", "HEAD") or "main"
