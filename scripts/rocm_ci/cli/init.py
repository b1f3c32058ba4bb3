"""`rocm-ci init`: writes a caller and a starting config for the project in the current folder."""

import argparse
import re
import subprocess
from pathlib import Path

from rocm_ci.cli import starter
from rocm_ci.cli.common import flag_type
from rocm_ci.config import yamlfile
from rocm_ci.config.source import DEFAULT_CONFIG
from rocm_ci.config.values import quoted
from rocm_ci.errors import ExitCode, UsageError

CALLER = Path(".github/workflows/rocm-ci.yml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--repository",
        type=flag_type(_parse_repository),
        metavar="OWNER/NAME",
        help="your organisation's copy of rocm-ci (default: beside this project's origin)",
    )


def main(args: argparse.Namespace) -> int:
    owner = re.search(r"[:/]([\w.-]+)/[\w.-]+/?$", _git("remote", "get-url", "origin"), re.ASCII)
    repository = args.repository or f"{owner[1] if owner else 'org'}/rocm-ci"
    files = {CALLER: starter.caller(repository, _default_branch()), DEFAULT_CONFIG: starter.config(Path())}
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
    return ExitCode.GREEN


def _parse_repository(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text, re.ASCII):
        raise ValueError(f"{quoted(text)} is not a repository. Write OWNER/NAME, such as my-org/rocm-ci.")
    return text


def _default_branch() -> str:
    """The remote's, else the usual one that exists here, else the current one."""
    return (
        _git("symbolic-ref", "--short", "refs/remotes/origin/HEAD").removeprefix("origin/")
        or _git("branch", "--list", "--format=%(refname:short)", "main", "master").partition("\n")[0]
        or _git("symbolic-ref", "--short", "HEAD")
        or "main"
    )


def _git(*arguments: str) -> str:
    """Empty without git, or outside a repository."""
    try:
        return subprocess.run(
            ["git", *arguments], capture_output=True, text=True, errors="replace"
        ).stdout.strip()
    except OSError:
        return ""
