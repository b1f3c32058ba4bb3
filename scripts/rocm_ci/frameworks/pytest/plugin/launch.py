"""The script that the project's interpreter runs. It loads this package without putting it on the path."""

import gc
import importlib
import importlib.util
import os
import sys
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
    gc.enable()
    return int(session.run(channel))


if __name__ == "__main__":
    raise SystemExit(launch())
