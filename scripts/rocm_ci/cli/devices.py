"""`rocm-ci devices`: the GPUs that this process may use."""

import argparse
import json
import os
import sys

from rocm_ci.errors import ExitCode
from rocm_ci.gpus.describe import SMI_SECONDS, describe, smi_commands
from rocm_ci.gpus.simulated import HOSTS
from rocm_ci.gpus.sysroot import VARIABLE
from rocm_ci.gpus.topology import discover
from rocm_ci.processes.commands import run_command
from rocm_ci.processes.stop import Stop
from rocm_ci.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    parser.epilog = f"To simulate a host, set {VARIABLE} to a folder or to one of: {', '.join(HOSTS)}."


def main(args: argparse.Namespace) -> int:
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
