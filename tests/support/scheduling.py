"""Cards and tests for a simulated scheduler, and the outcomes that its attempts add up to."""

from rocm_ci.journal.model import final_outcome
from rocm_ci.journal.records import Attempt
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary

SICK = AttemptSummary("crashed", 0.01, blame="device", breaks_process=True)


def cards(*names):
    return [frozenset(name) for name in names]


def make_cases(number, files=4, **fields):
    return [
        Case((f"t{n}", 0), f"f{n * files // number}", n, function=f"t{n // 4}_", **fields)
        for n in range(number)
    ]


def outcomes(simulation):
    excused = {case for case, finding in simulation.scheduler.findings() if finding.explained}
    return [
        final_outcome(
            [
                Attempt(verdict.outcome, experiment=planned.extra)
                for planned, verdict, _ in simulation.attempts[case]
            ],
            case in excused,
        )
        for case in simulation.cases
    ]
