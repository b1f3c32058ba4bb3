"""Declares GoogleTest to the config and the runner."""

from dataclasses import replace

from rocm_ci.frameworks.gtest.executor import GoogleTestExecutor
from rocm_ci.plan import Traits
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.settings.shapes import TEXTS, Key

FRAMEWORK = Framework(
    name="gtest",
    title="GoogleTest",
    ids="BINARY::SUITE.CASE",
    traits=Traits(lists=True),
    guarantees=set(Guarantee),
    key=Key(TEXTS, "Makes this a GoogleTest stage, with the binaries that these patterns match."),
    heeds={*USUAL_KEYS, "isolate", "import-timeout", "shorten-hangs"},
    build=lambda stage, own, _: replace(stage, paths=own.get("gtest")),
    executor=GoogleTestExecutor,
)
