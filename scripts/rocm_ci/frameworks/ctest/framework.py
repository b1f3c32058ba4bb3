"""Declares CTest to the config and the runner."""

from dataclasses import replace

from rocm_ci.frameworks.ctest.executor import CTestExecutor
from rocm_ci.plan import Traits
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.settings.shapes import LINE, Key

FRAMEWORK = Framework(
    name="ctest",
    title="CTest",
    ids="NAME",
    traits=Traits(lists=True),
    guarantees=set(Guarantee),
    key=Key(LINE, "Makes this a CTest stage, with this build folder."),
    heeds={*USUAL_KEYS, "import-timeout", "shorten-hangs"},
    build=lambda stage, own, _: replace(stage, paths=(own.get("ctest"),)),
    executor=CTestExecutor,
)
