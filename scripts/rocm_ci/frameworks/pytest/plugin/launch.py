"""The script that the project's interpreter runs. It loads this package without putting it on the path."""

import gc
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = "_rocm_ci_worker"  # Not its own name, since the project may have installed another rocm-ci.
PACKAGE = f"{ROOT}.frameworks.pytest.plugin"


def launch() -> int:
    gc.disable()  # Importing pytest makes many objects and next to no garbage.
    here = Path(__file__).resolve().parent
    if sys.path and Path(sys.path[0]).resolve() == here:
        del sys.path[0]
    spec = importlib.util.spec_from_file_location(ROOT, here.parents[2] / "__init__.py")
    assert spec
    sys.modules[ROOT] = importlib.util.module_from_spec(spec)
    channel = importlib.import_module(f"{PACKAGE}.channel").Channel(*map(int, sys.argv[1:]))
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, str(Path.cwd()))  # As `python -m pytest` does.
    if importlib.util.find_spec("pytest") is None:
        channel.send(sys.modules[f"{PACKAGE}.messages"].CannotStart(has_pytest=False))
        return 1
    session = importlib.import_module(f"{PACKAGE}.session")
    gc.freeze()
    gc.unfreeze()  # This puts them into the oldest generation, without a look at any.
    gc.enable()
    return int(session.run(channel))


def launch_ranks(argument: str) -> int:
    """Starts a worker's ranks, as torchrun would, and tells the supervisor of each one's end.

    The argument is JSON: a descriptor to write to, a signal to pass on, and each rank's command and files.
    """
    endings, stack_signal, commands = json.loads(argument)
    ranks: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
    for rank, (argv, descriptors) in enumerate(commands):
        env = {**os.environ, **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))}
        process = subprocess.Popen(argv, env=env, pass_fds=descriptors)
        ranks[process.pid] = rank, process
    for descriptor in {descriptor for _, descriptors in commands for descriptor in descriptors}:
        os.close(descriptor)

    def pass_on(number: int, _: object) -> None:
        for pid in ranks:
            with suppress(OSError):
                os.kill(pid, number)

    signal.signal(stack_signal, pass_on)
    while ranks:
        pid, status = os.wait()
        os.write(endings, b"%d %d\n" % (ranks.pop(pid)[0], os.waitstatus_to_exitcode(status)))
    return 0


if __name__ == "__main__":
    raise SystemExit(launch_ranks(sys.argv[2]) if sys.argv[1] == "ranks" else launch())
