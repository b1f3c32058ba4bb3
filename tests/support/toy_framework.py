"""A whole framework in one file. Each line of a list is a test's name, which is given to one command."""

from dataclasses import replace

from rocm_ci.frameworks.launcher import Launcher, LaunchingExecutor, policy_of
from rocm_ci.plan import Traits
from rocm_ci.processes.process import describe_status, signal_name
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee
from rocm_ci.runner.selection import Listing
from rocm_ci.scheduling.cases import Case
from rocm_ci.settings.shapes import ARGUMENTS, LINE, Key

SKIPPED = 77


class ToyExecutor(LaunchingExecutor):
    def __init__(self, context):
        [path], stage = context.paths, context.stage
        names = (context.directory / path).read_text().split()
        cases = [Case((name, 0), path, place, reruns=stage.reruns or 0) for place, name in enumerate(names)]
        super().__init__(context, Listing(cases, policy_of(context, stage.timeout)))

    def launcher(self, number, slot):
        return ToyWorker(self.context, number, slot)


class ToyWorker(Launcher):
    def attempt(self, order):
        command = self.context.stage.options["toy-command"]
        process = self.launch([*command, order.planned.case.key[0]], self.environment())
        while not process.finished():
            yield
        failure = "" if process.status in (0, SKIPPED) else describe_status(process.status)
        raw = self.ending(self.output.text(), failure, signal_name(process.status))
        if process.status == SKIPPED:
            raw.reported.outcome, raw.reported.message = "skipped", self.output.text()
        return raw


FRAMEWORK = Framework(
    name="toy",
    title="toy",
    ids="NAME",
    traits=Traits(lists=True),
    guarantees=set(Guarantee) - {Guarantee.COMPARES_LISTINGS},
    key=Key(LINE, "Makes this a toy stage, with this list of names."),
    own_keys={"toy-command": Key(ARGUMENTS, "The command that gets each name.")},
    heeds=USUAL_KEYS - {"args"},
    build=lambda stage, own, _: replace(
        stage, paths=(own.get("toy"),), options={"toy-command": own.get("toy-command", ("sh",))}
    ),
    executor=ToyExecutor,
)
