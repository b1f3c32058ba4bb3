"""The `rocm-ci` command. It imports only the command that was asked for, to start quickly."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from rocm_ci import __version__
from rocm_ci.errors import ExitCode, FatalError

# Each command's module has the functions NAME and NAME_flags.
COMMANDS = {
    "run": ("cli.jobs", "run one mode: build, install, every stage, report"),
    "test": ("cli.jobs", "run one pytest stage, with no config"),
    "rerun": ("cli.jobs", "run again only what is not green, and write the merged whole"),
    "debug": ("cli.results", "run one test in the foreground, in its environment, for a debugger"),
    "explain": ("cli.results", "find out by experiment why one test failed"),
    "report": ("cli.results", "merge result folders, JUnit files and crash logs into one report"),
    "triage": ("cli.results", "sort failures into causes"),
    "devices": ("cli.plan", "show the GPUs that this process may use"),
    "plan": ("cli.plan", "check the config and print the job matrix"),
    "init": ("cli.plan", "write a workflow and a starting config for this project"),
    "build": ("cli.jobs", "build a mode's wheels, for test jobs to share"),
    "github": ("github.steps", "the steps that the GitHub actions call"),
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rocm-ci",
        description="CI for ROCm projects: no test lost, no GPU idle, no red without a cause.",
        epilog="Exit codes: 0 green, 1 tests are red, 2 wrong usage or config, 3 the run itself is unsound.",
    )
    parser.add_argument("--version", action="version", version=f"rocm-ci {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (home, summary) in COMMANDS.items():
        # An abbreviation that worked today would break as soon as a flag is added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            module = importlib.import_module(f"rocm_ci.{home}")
            getattr(module, f"{name}_flags")(command)
            command.set_defaults(command_main=getattr(module, name))
    # argparse would take the first word after `--` for the optional RESULTS.
    end = argv.index("--") if "--" in argv and argv[0] == "debug" else len(argv)
    return parser.parse_args(argv[:end], argparse.Namespace(further=argv[end + 1 :]))


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(args.command_main(args))
    except FatalError as error:
        return _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _fail("interrupted", ExitCode.UNSOUND)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return ExitCode.UNSOUND
    except OSError as error:
        return _fail(str(error), ExitCode.UNSOUND)
    except Exception:  # noqa: BLE001 - Python's own exit code, 1, would blame the tests.
        import traceback

        return _fail(f"this is a bug in rocm-ci itself:\n{traceback.format_exc()}", ExitCode.UNSOUND)


def _fail(message: str, code: ExitCode) -> int:
    print(f"rocm-ci: {message}", file=sys.stderr)
    return int(code)
