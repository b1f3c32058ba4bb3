"""Gives commands to the real `rocm-ci`, in a project whose tests are real programs that obey the world."""

import json
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from oracle.behaviour import Event, Failure, Truth
from oracle.story import JOURNAL, host_of
from support.processes import wait_until

PROGRAMS = Path(__file__).with_name("programs")
_LIT_CONFIG = """
import lit.formats
config.name, config.suffixes, config.test_format = "suite", [".py"], lit.formats.ShTest()
config.excludes = ["lit.cfg.py"]
config.environment.update({!r})
"""


def build_cases(folder, flags):
    """One binary serves every world, since it asks for its cases as it starts."""
    subprocess.run(["g++", PROGRAMS / "cases.cpp", "-o", folder / "cases", *flags, "-pthread"], check=True)
    return folder / "cases"


class RealMachine:
    def __init__(self, world, project, tools, binary=None):
        """`tools` is a folder with CTest, and `binary` is from `build_cases`."""
        self.world, self.project, self.home, self._binary = world, project, project.path, binary
        self.time_limit = 8 if world.framework == "command" else 3
        self._env = {**host_of(world), "PYTHONDONTWRITEBYTECODE": "1"}
        if world.workers_per_card != 1:
            self._env["ORACLE_SHARES_CARDS"] = "1"
        self._env["PATH"] = f"{project.environment()['PATH']}:{tools}"
        for file in (PROGRAMS.with_name("behaviour.py"), *PROGRAMS.glob("*.py")):
            shutil.copy(file, self.home)

    def give(self, command, truth=None, interruption=None):
        """Returns the exit code, and the size of the journal that it left."""
        if truth:
            ledger, *settings = truth
            self._write_suite(Truth([], *settings))
            (self.home / "truth.json").write_text(json.dumps(settings))
            (self.home / "ledger").write_text("".join(f"{json.dumps(event)}\n" for event in ledger))
        job = self.project.start(*command, env=self._env)
        if interruption in ("cancel", "kill"):
            try:
                wait_until(lambda: job.poll() is not None or self._waits(len(ledger)))
            finally:
                job.send_signal(signal.SIGTERM if interruption == "cancel" else signal.SIGKILL)
        done = self.project.finish(job)
        self.output, self.errors = done.stdout, done.stderr
        if truth:
            ledger[:] = self._events()
        journal = done.folder / JOURNAL
        return done.code, journal.stat().st_size if journal.exists() else 0

    def _events(self):
        lines = (self.home / "ledger").read_text().split("\n")[:-1]
        events = (Event(*json.loads(line)) for line in lines)
        return [one._replace(failures=tuple(Failure(*each) for each in one.failures)) for one in events]

    def _waits(self, start):
        return any(event.what == "waits" for event in self._events()[start:])

    def _write_suite(self, truth):
        tests = truth.tests.values()
        for pattern in ("test_*.py", "case_*.py", "suite/case_*.py", "*_test"):
            for file in self.home.glob(pattern):
                file.unlink()
        files = {test.file: [one for one in tests if one.file == test.file] for test in tests}
        if self._binary:
            for file in files:
                (self.home / file).symlink_to(self._binary)
        match self.world.tool or self.world.framework:
            case "pytest":
                self.project.write({file: self._pytest_file(file, own, truth) for file, own in files.items()})
            case "ctest-cases":
                text = "".join(f'add_test({file} "{self.home / file}")\n' for file in files)
                text += f'set_tests_properties({" ".join(files)} PROPERTIES WORKING_DIRECTORY "{self.home}")'
                self.project.write({"build/CTestTestfile.cmake": text})
            case "lit":
                own = {name: value for name, value in self._env.items() if name.startswith("ORACLE")}
                line = f"RUN: {sys.executable} -S {self.home}/in_program.py script"
                self.project.write({test.id.replace("::", "/"): f"{line} {test.id}" for test in tests})
                self.project.write({"suite/lit.cfg.py": _LIT_CONFIG.format(own)})
            case "ctest":
                text = "".join(self._ctest_entries(own, truth) for own in files.values())
                self.project.write({"build/CTestTestfile.cmake": text})
            case "scripts":
                text = "import in_program\nin_program.as_script({!r})\n"
                self.project.write({test.id: text.format(test.id) for test in tests})

    def _ctest_entries(self, tests, truth):
        short_card, text = truth.sick_card if truth.sickness == "lists fewer" else None, ""
        for before, test in pairwise([None, *tests]):
            text += f"""
                if(NOT "$ENV{{ROCR_VISIBLE_DEVICES}}" STREQUAL "{short_card if test.needs_gpu else None}")
                  add_test({test.id} "{sys.executable}" -S "{self.home}/in_program.py" script {test.id})
                  set_tests_properties({test.id} PROPERTIES SKIP_RETURN_CODE 77)
                endif()
            """
            if before and self.world.grouped:
                text += f"""
                    if(NOT "$ENV{{ROCR_VISIBLE_DEVICES}}" STREQUAL "{self._card_without_groups(truth)}")
                      set_tests_properties({test.id} PROPERTIES DEPENDS {before.id})
                    endif()
                """
        return text

    def _card_without_groups(self, truth):
        return truth.sick_card if self.world.hides_groups else None

    def _pytest_file(self, file, tests, truth):
        lines = ["from in_pytest import *", "from in_program import CARD", f"LISTED = listing({file!r})"]
        if self.world.hides_groups:
            mark = f"pytest.mark.xdist_group({file!r})"
            lines += [f"if CARD != {self._card_without_groups(truth)}: pytestmark = {mark}"]
        for function, test in {test.id.partition("[")[0]: test for test in tests}.items():
            name = function.partition("::")[2]
            if function == test.id:
                lines += [f"def {name}(act): act()", f"if {function!r} not in LISTED: del {name}"]
            else:
                numbers = f"[n for n in (0, 1) if f'{function}[{{n}}]' in LISTED]"
                lines += [f"@pytest.mark.parametrize('n', {numbers})", f"def {name}(n, act): act()"]
        return "\n".join([*lines, ""])
