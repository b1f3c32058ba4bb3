"""`rocm-ci init`: writes a caller and a starting config for the project in the current folder."""

import argparse
import json
import re
from pathlib import Path
from string import Template

from rocm_ci.cli.flags import add_option
from rocm_ci.config.source import DEFAULT_CONFIG
from rocm_ci.config.starter import starting_config
from rocm_ci.errors import ExitCode, UsageError
from rocm_ci.git import ask_git
from rocm_ci.settings import yamlfile
from rocm_ci.settings.values import quoted

CALLER = Path(".github/workflows/rocm-ci.yml")


def init_flags(parser: argparse.ArgumentParser) -> None:
    about = "your organisation's copy of rocm-ci (default: beside this project's origin)"
    add_option(parser, "--repository OWNER/NAME", about, _parse_repository)


def init(args: argparse.Namespace) -> int:
    owner = re.search(r"[:/]([\w.-]+)/[\w.-]+/?$", ask_git(Path(), "remote", "get-url", "origin"), re.ASCII)
    repository = args.repository or f"{owner[1] if owner else 'org'}/rocm-ci"
    caller = _CALLER.substitute(repository=repository, branch=json.dumps(_default_branch()))
    files = {CALLER: caller, DEFAULT_CONFIG: starting_config(Path())}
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
    if CALLER not in existing:
        print(
            f"The caller uses {repository}. GitHub lends your runners only to your own organisation's copy."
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
    return (
        ask_git(Path(), "symbolic-ref", "--short", "refs/remotes/origin/HEAD").removeprefix("origin/")
        or ask_git(Path(), "branch", "--list", "--format=%(refname:short)", "main", "master").partition("\n")[
            0
        ]
        or ask_git(Path(), "symbolic-ref", "--short", "HEAD")
        or "main"
    )


_CALLER = Template("""\
name: ROCm tests
on:
  push:
    branches: [$branch]
  pull_request:
  merge_group:
  workflow_dispatch:
    inputs:
      rerun-of:
        description: The id of a red run, to run again only what is not green
permissions:
  contents: read
  actions: read  # For reruns. Add `statuses: write` and `pull-requests: write` for a status and a comment.
concurrency:
  group: $${{ github.workflow }}-$${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true
jobs:
  unit-tests:
    uses: $repository/.github/workflows/unit-tests.yml@v1
    with:
      rerun-of: $${{ inputs.rerun-of }}
""")
