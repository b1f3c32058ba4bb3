"""The pure scheduler, under random faults on a simulated clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replay
from rocm_ci.journal.records import FAILURES
from rocm_ci.scheduling.cases import Case, in_running_order, shard_of, units_of, weigh
from rocm_ci.scheduling.density import Density
from rocm_ci.scheduling.messages import AttemptSummary, Policy, Run, Start
from rocm_ci.scheduling.queue import SlotState
from rocm_ci.scheduling.scheduler import Scheduler
from rocm_ci.scheduling.time_limits import LimitSettings, TimeLimits
from simulation import Simulation
from support.scheduling import SICK, cards, make_cases, outcomes

FATES = [
    *[AttemptSummary("passed", seconds) for seconds in (0.001, 0.1, 0.1, 3)],
    AttemptSummary("skipped"),
    AttemptSummary("skipped", reason="another"),
    AttemptSummary("error", absent=True),
    AttemptSummary("error", began=False),
    AttemptSummary("failed", tolerated=True),
    AttemptSummary("failed", 0.1),
    AttemptSummary("failed", 0.1, breaks_process=True),
    AttemptSummary("failed", 0.1, blame="contention"),
    AttemptSummary("crashed", 0.1, breaks_process=True),
    AttemptSummary("crashed", 0.1, blame="device", breaks_process=True),
    AttemptSummary("timeout"),
    None,
]


@st.composite
def suites(draw):
    cases = make_cases(draw(st.integers(1, 40)), draw(st.integers(1, 6)), reruns=draw(st.integers(0, 2)))
    timed = draw(st.booleans())
    for case in cases:
        case.groups = draw(st.sampled_from([(), (), (), ("a",), ("b",)]))
        case.past_seconds = draw(st.sampled_from([None, 0.0, 0.1, 5])) if timed else None
    return cases


def never_on_a_drained_card_nor_beside_a_lone_retry(simulation, command):
    if isinstance(command, Run | Start):
        slot = simulation.scheduler.slots[command.slot]
        assert slot.cards.isdisjoint(simulation.drained)
    if isinstance(command, Run) and command.planned.kind != "first" and not command.planned.case.groups:
        planned = command.planned
        replays = planned.serves or planned.before or (planned.kind == "contention" and planned.controlled)
        assert not slot.ran or replays or (planned.shares and planned.case not in dict(slot.ran))
    if isinstance(command, Run) and command.planned.kind == "contention":
        assert all(mate.state is SlotState.EMPTY for mate in slot.mates)


@settings(max_examples=400)
@given(
    cases=suites(),
    leases=st.lists(st.sampled_from(cards("", "a", "a", "b", "c", "d", "ab", "cd")), min_size=1, max_size=6),
    fates=st.lists(st.sampled_from(FATES), min_size=1, max_size=12),
    isolate=st.sampled_from(["worker", "worker", "file", "test"]),
    maxfail=st.sampled_from([0, 0, 0, 3]),
    halt_at=st.none() | st.floats(0, 20),
    bad_luck=st.sampled_from([0, 0, 0.2]),
    probes=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_each_test_is_settled_once_and_the_run_ends(
    cases, leases, fates, isolate, maxfail, halt_at, bad_luck, probes, seed
):
    draw = random.Random(seed)
    run = Simulation(
        leases,
        cases,
        lambda planned, slot: draw.choice(fates),
        Policy(LimitSettings(5), isolate, maxfail, probes),
        starts=lambda slot: draw.random() >= bad_luck,
        healthy=lambda card: draw.random() >= bad_luck,
        halt_at=halt_at,
        watch=never_on_a_drained_card_nor_beside_a_lone_retry,
    ).run()
    assert set(run.settled.values()) <= {1}
    if not run.scheduler.halted and not all(slot.retired for slot in run.scheduler.slots):
        assert set(run.settled) == set(cases)
    for case, attempts in run.attempts.items():
        assert [planned.kind == "first" for planned, _, _ in attempts] == [True] + [False] * (
            len(attempts) - 1
        )
        assert len(attempts) <= case.reruns + 3
        assert all(verdict.outcome in FAILURES for _, verdict, _ in attempts[:-1])


@settings(max_examples=300)
@given(cases=suites(), workers=st.integers(1, 5), seed=st.integers(0, 99))
def test_a_group_runs_in_one_process_in_its_order_though_tests_fail(cases, workers, seed):
    draw = random.Random(seed)
    processes = {}

    def behave(planned, slot):
        processes.setdefault(planned.case, (slot, run.scheduler.slots[slot].starts))
        return AttemptSummary(draw.choice(["passed", "passed", "failed"]), draw.random())

    run = Simulation([frozenset()] * workers, cases, behave, Policy(maxfail=draw.choice([0, 4])))
    run.run()
    for group in "ab":
        members = [case for case in run.attempts if group in case.groups]
        assert members == [case for case in cases if group in case.groups][: len(members)]
        assert len({processes[case] for case in members}) <= 1


@given(cases=suites(), shards=st.integers(1, 7))
def test_shards_cover_the_collection_once_and_part_no_group(cases, shards):
    weigh(cases)
    parts = [shard_of(cases, number + 1, shards) for number in range(shards)]
    assert sorted(case.position for part in parts for case in part) == list(range(len(cases)))
    assert sum(any("a" in case.groups for case in part) for part in parts) <= 1
    assert sum(map(len, units_of(cases))) == len(cases)


@pytest.mark.parametrize("seconds", [0.0001, 0.05, 5])
@pytest.mark.parametrize("files", [1, 4, 20])
@pytest.mark.parametrize("sick", range(4))
def test_a_sick_card_is_drained_with_few_victims(sick, files, seconds):
    behave = lambda planned, slot: SICK if slot == sick else AttemptSummary("passed", seconds)  # noqa: E731
    run = Simulation(cards(*"0123"), make_cases(80, files), behave).run()
    ends = outcomes(run)
    assert set(ends) <= {"passed", "flaky"}
    assert ends.count("flaky") <= 2
    assert run.drained == ({str(sick)} if "flaky" in ends else set())


def test_what_failed_last_time_overtakes_nothing():
    cases = make_cases(4, past_seconds=0.1)
    cases[1].past_seconds = cases[2].past_seconds = cases[3].past_seconds = 0.5
    cases[2].failed_last_time = True
    weigh(cases)
    assert [unit[0].path for unit in in_running_order(cases, 2, timed=True)] == ["f1", "f3", "f0", "f2"]


def test_tests_that_fail_on_every_card_drain_nothing():
    behave = lambda planned, slot: SICK if planned.case.position < 10 else AttemptSummary("passed", 0.1)  # noqa: E731
    run = Simulation(cards(*"0123"), make_cases(80), behave).run()
    assert (outcomes(run), run.drained) == (["crashed"] * 10 + ["passed"] * 70, set())
    assert {finding.kind for _, finding in run.scheduler.findings()} == {"reproducible"}


@pytest.mark.parametrize(("leases", "first"), [(cards("0", "1"), "f2"), (cards("0"), "f0")])
def test_the_longest_test_runs_first_unless_one_worker_runs_them_all(leases, first):
    cases = make_cases(8, past_seconds=0.1)
    cases[5].past_seconds = 0.5
    run = Simulation(leases, cases, lambda *_: AttemptSummary("passed", 0.1)).run()
    assert next(iter(run.attempts)).path == first


@pytest.mark.parametrize(
    ("case", "limits", "hung", "slowest", "seconds"),
    [
        ({}, LimitSettings(), 0, 0, 600),
        ({}, LimitSettings(stage=30), 0, 0, 30),
        ({}, LimitSettings(flag=20, stage=30), 0, 0, 20),
        ({"timeout": 50}, LimitSettings(flag=20, stage=30, factor=3), 0, 0, 150),
        ({"timeout": 0}, LimitSettings(), 2, 1, float("inf")),
        ({}, LimitSettings(), 1, 1, 600),
        ({}, LimitSettings(), 2, 1, 60),
        ({}, LimitSettings(), 2, 9, 90),
        ({"past_seconds": 20}, LimitSettings(), 2, 9, 200),
        ({}, LimitSettings(), 2, 100, 600),
        ({}, LimitSettings(shorten_hangs=False), 2, 1, 600),
    ],
)
def test_time_limits(case, limits, hung, slowest, seconds):
    so_far, (finished, *others) = TimeLimits(), make_cases(3)
    so_far.took(finished, "passed", slowest)
    for other in others[:hung]:
        so_far.took(other, "timeout", 600)
    assert so_far.of(Case(("t", 0), "f", function=finished.function, **case), limits).seconds == seconds
    assert not so_far.of(Case(("another", 0), "f", **case), limits).shortened


def test_hangs_in_a_run_like_jax_s_cost_at_most_two_gpu_hours():
    assert replay.hang_hours() <= 2


@pytest.mark.full
@pytest.mark.parametrize(("workers", "shards"), [(4, 1), (8, 1), (64, 1), (4, 16)])
def test_the_simulated_makespan_is_near_its_bound(workers, shards):
    assert replay.excess_over_bound(workers, shards, with_crashes=False) <= 0.05


def test_reruns_do_not_put_maxfail_off():
    run = Simulation(
        cards("0"), make_cases(30, reruns=1), lambda *_: AttemptSummary("failed"), Policy(maxfail=2)
    ).run()
    assert len(run.attempts) == 2


@settings(max_examples=100)
@given(cases=suites(), workers=st.integers(2, 5), sick=st.integers(0, 1), seed=st.integers(0, 99))
def test_no_skip_rests_on_a_blind_card(cases, workers, sick, seed):
    draw = random.Random(seed)
    needs_gpu = {case for case in cases if draw.random() < 0.5}

    def behave(planned, slot):
        if slot == sick and planned.case in needs_gpu:
            return AttemptSummary("skipped", reason=draw.choice("ab"))
        return AttemptSummary("passed", draw.choice([0.001, 2]))

    run = Simulation(cards(*"abcde"[:workers]), cases, behave).run()
    assert outcomes(run) == ["passed"] * len(cases)
    assert run.drained <= {"ab"[sick]}
    assert not run.drained or all(slot != sick for tries in run.attempts.values() for _, _, slot in tries)


@settings(max_examples=200)
@given(cases=suites(), workers=st.integers(2, 4), seed=st.integers(0, 99))
def test_nothing_rests_on_a_blind_card_after_a_reset_or_a_failure(cases, workers, seed):
    """The first card is blind: it skips some tests, and passes on the CPU those that fail on a GPU."""
    draw = random.Random(seed)
    needs_gpu, broken, hit = ({case for case in cases if draw.random() < 0.4} for _ in range(3))

    def behave(planned, slot):
        if planned.case in hit and planned.kind == "first":
            hit.remove(planned.case)
            return AttemptSummary("crashed", 0.1, breaks_process=True, bystander=True)
        if slot == 0 and planned.case in needs_gpu - broken:
            return AttemptSummary("skipped", reason="no GPU")
        return AttemptSummary(
            "failed" if slot and planned.case in broken else "passed", draw.choice([0.001, 2])
        )

    run = Simulation(cards(*"abcd"[:workers]), cases, behave).run()
    ends = dict(zip(cases, outcomes(run), strict=True))
    assert set(run.settled) == set(cases) and "skipped" not in ends.values()
    if run.drained:
        assert ends == {case: "failed" if case in broken else "passed" for case in cases}


DIES = AttemptSummary("crashed", 0.1, breaks_process=True, fatal_cause="SIGABRT")


def starts(run):
    return sum(slot.starts for slot in run.scheduler.slots)


def test_a_hopeless_stage_stops_within_40_starts():
    run = Simulation(
        cards(*"abcd"), make_cases(5000, 100), lambda *_: DIES, Policy(stops_if_hopeless=True)
    ).run()
    assert run.scheduler.early_stop.tripped and starts(run) <= 40


@given(files=st.integers(2, 30), broken=st.sets(st.integers(0, 29), max_size=8), workers=st.integers(1, 4))
def test_a_few_broken_files_never_stop_healthy_ones(files, broken, workers):
    cases = make_cases(files * 20, files)
    paths = {f"f{number}" for number in broken} - {f"f{files // 2}"}
    run = Simulation(
        cards(*"abcd"[:workers]),
        cases,
        lambda planned, _: DIES if planned.case.path in paths else AttemptSummary("passed", 0.01),
        Policy(stops_if_hopeless=True),
    ).run()
    assert len(run.settled) == len(cases)


@pytest.mark.parametrize("workers", [1, 4])
def test_ordinary_failures_share_their_fresh_processes(workers):
    cases = make_cases(500, reruns=3)
    run = Simulation(cards(*"abcd"[:workers]), cases, lambda *_: AttemptSummary("failed", 0.1)).run()
    assert {len(attempts) for attempts in run.attempts.values()} == {4}
    assert starts(run) <= 5 * workers


@pytest.mark.parametrize(
    ("capacity", "crashes_above", "best"), [(1, 99, 4), (4, 99, 16), (8, 8, 8), (8, 2, 2)]
)
def test_auto_comes_near_the_best_fixed_density(capacity, crashes_above, best):
    def simulate(slots, density=None):
        def behave(planned, slot):
            busy = [one for one in run.scheduler.slots if one.state is SlotState.RUNNING]
            if len(busy) > crashes_above and planned.kind == "first":
                return AttemptSummary("crashed", 0.1, blame="contention", breaks_process=True)
            beside = sum(one.cards == run.scheduler.slots[slot].cards for one in busy)
            return AttemptSummary("passed", max(beside / capacity, 1))

        run = Simulation(cards(*("abcd" * 8)[:slots]), make_cases(1000, 100), behave, density=density)
        return run.run()

    found = simulate(32, density := Density(4, 4, 32))
    fixed = simulate(best)
    assert (density.workers, len(found.settled)) == (best, 1000)
    assert found.now <= 1.5 * fixed.now
    assert simulate(32, Density(best, 4, 32, settled=True)).now <= 1.1 * fixed.now


def test_a_batch_leaves_out_the_tests_that_another_worker_took_in_the_same_round():
    scheduler, cases = Scheduler([frozenset()] * 2), make_cases(8, 1)
    scheduler.tick(0)
    for slot in (0, 1):
        scheduler.worker_ready(slot, 0)
    scheduler.collected(cases, Policy(batches=True), 0)
    _, *orders = scheduler.attempt_ended(0, AttemptSummary("failed", 10), 10)
    assert len(orders[0].following) == 6
    first, second = ([one.planned.case, *one.following] for one in map(scheduler.up_to_date, orders))
    assert first + second == cases[1:]
