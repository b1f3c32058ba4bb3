"""Replays a run shaped like a real, crash-heavy one of JAX through the scheduler, on a simulated clock.

The counts are that run's. The durations are drawn from a log-normal distribution.
"""

import math
import random

from rocm_ci.scheduling.cases import Case, shard_of, weigh
from rocm_ci.scheduling.messages import AttemptSummary, Policy
from rocm_ci.scheduling.time_limits import LimitSettings
from simulation import Simulation

TESTS, FILES, CRASHES, HANG_FAMILIES = 35_287, 120, 54, (12, 10, 1)
START_SECONDS = 27.0
THAT_RUN_S_LIMIT = 3580


def jax_shaped(history, seed=1):
    """The tests, their true seconds, and those that crash and hang."""
    draw = random.Random(seed)
    shares = [draw.lognormvariate(0, 1.3) for _ in range(FILES)]
    files = sorted(draw.choices(range(FILES), shares, k=TESTS))
    pace = [draw.lognormvariate(-1.2, 0.8) for _ in range(FILES)]
    cases = [Case((f"t{n}", 0), f"file{file}", n, function=f"t{n // 30}_") for n, file in enumerate(files)]
    seconds = {
        case: min(pace[file] * draw.lognormvariate(0, 1.1), 120)
        for case, file in zip(cases, files, strict=True)
    }
    hangs = set()
    for size, family in zip(HANG_FAMILIES, draw.sample(range(TESTS // 30), 3), strict=True):
        members = cases[family * 30 : family * 30 + 30]
        seconds |= {case: draw.uniform(0.1, 1) for case in members}
        hangs.update(draw.sample(members, size))
    for case in cases if history else ():  # No two runs take quite the same time.
        case.past_seconds = seconds[case] * draw.lognormvariate(0, 0.1)
    crashes = set(draw.sample([case for case in cases if case not in hangs], CRASHES))
    return cases, seconds, crashes, hangs


def simulate(cases, seconds, workers, crashes=(), hangs=(), limits=None):
    def behave(planned, slot):
        outcome = "timeout" if planned.case in hangs else "crashed" if planned.case in crashes else "passed"
        return AttemptSummary(outcome, seconds[planned.case], breaks_process=outcome != "passed")

    leases = [frozenset({str(card)}) for card in range(workers)]
    return Simulation(leases, cases, behave, Policy(limits or LimitSettings()), START_SECONDS).run()


def hang_hours(limits=None):
    cases, seconds, crashes, hangs = jax_shaped(history=False)
    return simulate(cases, seconds, 4, crashes, hangs, limits).hang_seconds / 3600


def excess_over_bound(workers, shards=1, with_crashes=True):
    """The bound is the first start, and an even share of the tests and of the restarts that crashes force."""
    cases, seconds, crashes, _ = jax_shaped(history=True)
    crashes = crashes if with_crashes else ()
    weigh(cases)
    parts = [shard_of(cases, number + 1, shards) for number in range(shards)]
    makespan = max(simulate(part, seconds, workers, crashes).now for part in parts)
    work = math.fsum(seconds.values()) + len(crashes) * START_SECONDS
    return makespan / (START_SECONDS + max(work / workers / shards, *seconds.values())) - 1


def main():
    print("| Hangs on 4 workers | GPU-hours |\n|---|--:|")
    for name, limits in {
        f"A limit of {THAT_RUN_S_LIMIT:,} s": LimitSettings(THAT_RUN_S_LIMIT, shorten_hangs=False),
        "The default limit": LimitSettings(shorten_hangs=False),
        "The default limit and the family rule": LimitSettings(),
    }.items():
        print(f"| {name} | {hang_hours(limits):.2f} |")
    print(f"\n| Makespan over its lower bound | No crashes | {CRASHES} crashes |\n|---|--:|--:|")
    for workers, shards in ((4, 1), (8, 1), (64, 1), (4, 16)):
        name = f"{shards} shards of {workers} workers" if shards > 1 else f"{workers} workers"
        figures = [excess_over_bound(workers, shards, crashes) for crashes in (False, True)]
        print(f"| {name} | {figures[0]:.1%} | {figures[1]:.1%} |")


if __name__ == "__main__":
    main()
