"""Control experiments: what must be shown before a card or a neighbour is blamed."""

import random
from collections import Counter, defaultdict
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ci.scheduling.messages import AttemptSummary, Policy
from rocm_ci.scheduling.queue import SlotState
from simulation import Simulation
from support.scheduling import SICK, cards, make_cases, outcomes

PASSED = AttemptSummary("passed", 1.0)
OUT_OF_MEMORY = AttemptSummary("failed", 1.0, blame="contention")


def skip(reason="no GPU"):
    return AttemptSummary("skipped", 1.0, reason=reason)


def simulate(leases, cases, behave, **fields):
    """`behave` is given the test, the slot, and the tests that the slot's process has run."""

    def attempt(planned, number):
        slot = run.scheduler.slots[number]
        return behave(planned.case, slot, [case for case, _ in slot.ran])

    run = Simulation(leases, cases, attempt, **fields)
    return run.run()


def findings(run):
    return dict(run.scheduler.findings())


def starts(run):
    return sum(slot.starts for slot in run.scheduler.slots)


@given(every=st.integers(2, 6), leases=st.sampled_from(["01", "0123", "0011", "00"]), files=st.integers(1, 8))
def test_a_suite_that_hangs_its_own_gpu_is_red_and_costs_no_card(every, leases, files):
    behave = lambda case, slot, before: SICK if len(before) == every - 1 else PASSED  # noqa: E731
    run = simulate(cards(*leases), make_cases(40, files), behave)
    assert not run.drained
    assert set(outcomes(run)) == {"passed", "crashed"}
    assert all(len(finding.predecessors) == every - 1 for finding in findings(run).values())


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("healthy_for", [0, 3])
@pytest.mark.parametrize("leases", ["012", "000111"])
def test_a_card_that_fails_the_control_costs_no_red_test(leases, healthy_for, grouped):
    cases, launches = make_cases(48, 8), Counter()
    for case in cases:
        case.groups = (case.path,) * grouped

    def behave(case, slot, before):
        launches[slot.cards] += 1
        return SICK if "0" in slot.cards and launches[slot.cards] > healthy_for else PASSED

    run = simulate(cards(*leases), cases, behave)
    assert (run.drained, set(outcomes(run))) == ({"0"}, {"passed", "flaky"})


@pytest.mark.parametrize(("hardware", "outcome"), [(True, "flaky"), (False, "crashed")])
def test_only_a_memory_error_needs_no_control(hardware, outcome):
    fates = [SICK._replace(hardware=hardware, event="reset", card="0")]
    behave = lambda case, slot, before: fates.pop() if fates and "0" in slot.cards else PASSED  # noqa: E731
    run = simulate(cards(*"01"), make_cases(8), behave)
    assert (Counter(outcomes(run)), run.drained) == ({"passed": 7, outcome: 1}, set())


def test_a_test_that_always_resets_its_card_takes_the_blame_for_its_neighbour():
    culprit, victim = cases = make_cases(2, 2)
    tries = Counter()

    def behave(case, slot, before):
        tries[case] += 1
        if case is victim and tries[case] > 1:
            return PASSED
        return SICK._replace(event=f"reset {tries[case]}", card=min(slot.cards))

    assert outcomes(simulate(cards(*"001"), cases, behave)) == ["crashed", "flaky"]
    assert tries[culprit] == 3


def test_a_rule_for_a_neighbours_reset_hides_no_failure_of_the_test_itself():
    fates = [SICK._replace(event="reset", card="0", tolerated=True)]
    own = PASSED._replace(outcome="failed")
    run = simulate(cards(*"00"), make_cases(1), lambda case, slot, before: fates.pop() if fates else own)
    [attempts] = run.attempts.values()
    assert [result.outcome for _, result, _ in attempts] == ["crashed", "failed"]


@settings(max_examples=60)
@given(workers=st.integers(1, 4), files=st.integers(1, 6), room=st.integers(3, 8), per_card=st.booleans())
def test_a_suite_that_leaks_is_red_at_any_number_of_workers(workers, files, room, per_card):
    def behave(case, slot, before):
        held = len(before) + per_card * sum(len(mate.ran) for mate in slot.mates)
        return OUT_OF_MEMORY if held >= room else PASSED

    run = simulate(cards(*"0" * workers), make_cases(48, files), behave)
    assert "failed" in outcomes(run)


def test_a_leak_that_no_single_process_could_show_is_red():
    def behave(case, slot, before):
        return OUT_OF_MEMORY if len(before) + sum(len(mate.ran) for mate in slot.mates) >= 10 else PASSED

    assert "failed" in outcomes(simulate(cards(*"00"), make_cases(16, 2), behave))


@pytest.mark.parametrize("isolate", ["worker", "file"])
def test_real_contention_is_excused_after_the_same_earlier_tests_and_in_few_starts(isolate):
    earlier = defaultdict(list)

    def behave(case, slot, before):
        earlier[case].append(set(before))
        return OUT_OF_MEMORY if case.position % 2 and any(mate.warm for mate in slot.mates) else PASSED

    run = simulate(cards(*"00"), make_cases(40, 2), behave, policy=Policy(isolate=isolate))
    assert set(outcomes(run)) == {"passed", "flaky"}
    assert len(findings(run)) > 15
    assert all(earlier[case][0] <= earlier[case][-1] for case in findings(run))
    assert starts(run) <= 4


def test_a_worker_that_ran_nothing_is_no_neighbour():
    fates = [OUT_OF_MEMORY]
    run = simulate(cards(*"00"), make_cases(1), lambda *_: fates.pop() if fates else PASSED)
    assert outcomes(run) == ["failed"]


def test_a_retry_whose_earlier_tests_end_the_process_excuses_nothing():
    cases, tries = make_cases(8, 2), Counter()

    def behave(case, slot, before):
        tries[case] += 1
        if case is cases[0] and tries[case] > 1:
            return AttemptSummary("crashed", breaks_process=True)
        return OUT_OF_MEMORY if case is cases[2] and tries[case] == 1 else PASSED

    assert outcomes(simulate(cards(*"00"), cases, behave))[2] == "failed"


@pytest.mark.parametrize("when_fresh", [False, True])
def test_a_skip_that_depends_on_order_costs_no_card(when_fresh):
    cases = make_cases(12, 4)

    def behave(case, slot, before):
        first_of_file = case.position % 3 == 0
        if when_fresh:
            return skip("not initialised") if case is cases[0] and not before else PASSED
        after_its_own = any(other.path == case.path for other in before)
        return skip(f"{case.path} is initialised") if after_its_own and not first_of_file else PASSED

    run = simulate(cards(*"0123"), cases, behave)
    assert not run.drained
    assert {finding.kind for finding in findings(run).values()} == {"skip depends on the process"}
    assert all(finding.predecessors for finding in findings(run).values())


@pytest.mark.parametrize("can_restart", [True, False])
def test_a_card_that_skips_in_a_fresh_process_too_is_taken_out(can_restart):
    behave = lambda case, slot, before: skip() if "0" in slot.cards and case.position % 2 else PASSED  # noqa: E731
    begun = Counter()

    def may_start(slot):
        begun[slot] += 1
        return can_restart or slot != 0 or begun[slot] == 1

    run = simulate(cards(*"012"), make_cases(24, 6), behave, starts=may_start)
    assert (run.drained, set(outcomes(run))) == ({"0"}, {"passed"})
    assert all(slot != 0 for attempts in run.attempts.values() for _, _, slot in attempts)


@pytest.mark.parametrize("skipping", [0, 2])
def test_what_a_process_passed_runs_again_if_order_does_not_explain_its_skip(skipping):
    cases = make_cases(16, 4)

    def behave(case, slot, before):
        if slot.number == 0 and slot.starts == 1:  # It sees no GPU, and falls back to the CPU.
            return skip() if case is cases[skipping] else PASSED
        return AttemptSummary("failed") if case is cases[1] else PASSED

    run = simulate(cards(*"01"), cases, behave)
    assert (run.drained, outcomes(run)[1]) == (set(), "failed")


def test_a_leak_is_red_though_the_test_that_met_it_comes_early_in_the_listing():
    cases = make_cases(8, 2)

    def behave(case, slot, before):
        if len(before) + sum(len(mate.ran) for mate in slot.mates) >= 7:
            return OUT_OF_MEMORY
        return AttemptSummary("passed", 2.0 if case.path == "f0" else 9.0 if case is cases[7] else 0.1)

    def with_the_test_in_hand(case, slot, before):
        running = [mate.planned for mate in slot.mates if mate.planned]
        return behave(case, slot, before + running)

    run = simulate(cards(*"00"), cases, with_the_test_in_hand, policy=Policy(prefetches=False))
    assert outcomes(run)[3] == "failed"
    assert "out of memory in one process too" in findings(run)[cases[3]].message


def test_an_expected_failure_is_not_red_for_having_met_a_sick_card():
    cases = make_cases(16, 4)

    def behave(case, slot, before):
        return SICK if "0" in slot.cards else AttemptSummary("xfailed") if case is cases[0] else PASSED

    run = simulate(cards(*"01"), cases, behave)
    assert (run.drained, set(outcomes(run))) == ({"0"}, {"passed", "flaky"})


@pytest.mark.parametrize("first", range(0, 4500, 1500))
def test_groups_on_faulty_cards_are_settled_once_whatever_befalls_their_controls(first):
    absent, crashed = AttemptSummary("error", absent=True), AttemptSummary("crashed", breaks_process=True)
    fates = [PASSED, SICK, OUT_OF_MEMORY, skip(), absent, crashed, AttemptSummary("failed"), None]
    for seed in range(first, first + 1500):
        draw = random.Random(seed)
        cases = make_cases(draw.randint(1, 10), draw.randint(1, 3), reruns=draw.randint(0, 2))
        for case in cases:
            case.groups = draw.choice([(), ("a",), ("a",), ("b",)])
        own = draw.choices(fates, k=draw.randint(2, 6))
        leases = cards(*draw.choices(["a", "a", "b", "ab"], k=draw.randint(1, 4)))
        behave = lambda *_, draw=draw, own=own: draw.choice(own)  # noqa: E731
        run = simulate(leases, cases, behave, policy=Policy(probes=draw.random() < 0.5))
        assert set(run.settled.values()) <= {1}, seed
        assert set(run.settled) == set(cases) or all(slot.retired for slot in run.scheduler.slots), seed


@pytest.mark.parametrize("leases", ["00", "0011"])
@pytest.mark.parametrize("first_breaks_alone", [False, True])
def test_resets_that_end_a_groups_first_test_do_not_hide_its_second(leases, first_breaks_alone):
    """Every other test resets its card, and a rule tolerates all crashes."""
    first, second, *others = make_cases(14, 14)
    second.path, second.position = first.path, 1
    first.groups = second.groups = ("g",)
    resets, begun = count(), []

    def behave(case, slot, before):
        crash = SICK._replace(event=next(resets), card=min(slot.cards), tolerated=True, seconds=1.0)
        is_hit = any(mate.state is SlotState.RUNNING and mate.planned for mate in slot.mates)
        if case is first:
            return crash if begun and (is_hit or first_breaks_alone) else PASSED
        begun.extend([case] * (case is second))
        return PASSED._replace(outcome="failed") if case is second and not is_hit else crash

    run = simulate(cards(*leases), [first, second, *others], behave)
    outcomes = [result.outcome for _, result, _ in run.attempts[second]]
    assert (outcomes[0], "failed" in outcomes) == ("crashed", not first_breaks_alone)
    assert run.scheduler.left_in_doubt() == [second] * first_breaks_alone


@pytest.mark.parametrize("leases", ["01", "012", "0011"])
def test_no_test_passes_without_its_group_whichever_tests_the_cards_lack(leases):
    """The last card has every test. Some tests skip, and some crash once, as if by their card."""
    for seed in range(300):
        draw = random.Random(seed)
        cases = make_cases(draw.randint(2, 12), draw.randint(1, 3), reruns=1)
        for case in cases:
            case.groups = draw.choice([(), ("a",), ("a",), ("b",)])
        lacked = {(card, case) for card in sorted({*leases})[:-1] for case in cases if draw.random() < 0.3}
        skipping, crashing = ({case for case in cases if draw.random() < 0.2} for _ in range(2))
        together = {}

        def behave(case, slot, before, drawn=(cases, lacked, skipping, crashing, together)):
            cases, lacked, skipping, crashing, together = drawn
            card = min(slot.cards)
            if (card, case) in lacked:
                return AttemptSummary("error", absent=True)
            if case in skipping:
                return skip()
            if slot.planned.kind != "control":
                group = [one for one in cases[: case.position] if case.groups and one.groups == case.groups]
                together[case] = all(one in before and (card, one) not in lacked for one in group)
            if case in crashing and slot.planned.kind != "control":
                crashing.remove(case)
                return SICK._replace(hardware=True)
            return PASSED

        run = simulate(cards(*leases), cases, behave)
        assert run.settled == Counter(cases) or run.drained, seed
        last = {case: attempts[-1][1] for case, attempts in run.attempts.items() if case in run.settled}
        assert all(together[case] for case in last if last[case].outcome == "passed"), seed
        assert run.drained or not any(run.attempts[case][0][1].absent for case in cases), seed


def test_a_skip_that_no_second_card_can_try_is_accepted():
    cases = make_cases(8)

    def behave(case, slot, before):
        return PASSED if case is not cases[0] else skip() if "0" in slot.cards else absent

    absent = AttemptSummary("error", absent=True)
    run = simulate(cards(*"01"), cases, behave, watch=lambda run, _: run.now < 100 or pytest.fail("no end"))
    assert run.settled == Counter(cases) and not run.drained
