"""The finish action."""

from rocm_ci.cli.common import make_display
from rocm_ci.errors import UnsoundError
from rocm_ci.github.finish import end_supervisor
from rocm_ci.github.step import Step, set_outputs
from rocm_ci.results.folder import claim, is_result_folder


def finish(step: Step) -> None:
    folders = sorted(step.results.glob("*"))
    if folders:  # Before all else, so that whatever there is gets uploaded.
        set_outputs({"artifact": folders[0].name, "path": step.results})
    for folder in folders:
        if not end_supervisor(folder):
            raise UnsoundError("The supervisor cannot be ended. Its journal is uploaded as it stands.")
        if is_result_folder(folder) and not step.concluded(folder).exists():
            from rocm_ci.cli.conclude import conclude  # Slow to load, and seldom needed.

            with claim(folder, keep=True):
                conclude(folder, make_display())
