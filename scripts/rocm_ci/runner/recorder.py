"""Writes each attempt to the journal with its evidence, and tells the scheduler what it needs of it."""

import shutil
import time
from collections.abc import Iterable, Sequence
from itertools import accumulate

from rocm_ci.events.kernels import WAITS_FOR_GPU
from rocm_ci.events.reader import signature_of
from rocm_ci.gpus.describe import uncorrectable_errors
from rocm_ci.journal.records import FAILURES, RED, Attempt, Finding, ListedTest, TestKey
from rocm_ci.processes.commands import TICK
from rocm_ci.runner.context import Age, StageContext
from rocm_ci.runner.executor import RawResult, Worker, attempt_of
from rocm_ci.runner.programs import Program
from rocm_ci.scheduling.cases import Case
from rocm_ci.scheduling.messages import AttemptSummary, PlannedAttempt
from rocm_ci.scheduling.queue import ProcessTests
from rocm_ci.signatures import Signature
from rocm_ci.text import clip

_SUSPECTS = 5  # So many tests before a GPU fault may be blamed for it. For a hang, any may.


class Recorder:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._journal = context.journal
        self._epoch = time.time() - time.monotonic()
        self._memory_errors = uncorrectable_errors(context.host)
        self._held: dict[Case, Attempt] = {}  # Skips and the like, until a second card confirms them.
        self._untolerated: set[Case] = set()
        self._ages_so_far: dict[Case, set[Age]] = {}
        self._programs: dict[Case, Program] = {}
        self._moved: dict[Case, set[TestKey]] = {}  # What was red in a program when it went to another card.

    def record(self, worker: Worker, raw: RawResult, before: ProcessTests) -> tuple[Attempt, AttemptSummary]:
        """`before` is what its process had run."""
        planned = worker.planned
        assert planned
        attempt, log = attempt_of(raw)
        if raw.cut_needlessly:
            return attempt, AttemptSummary(attempt.outcome, bystander=True)
        attempt.started, attempt.seconds = round(self._epoch + worker.began, 4), round(attempt.seconds, 4)
        attempt.devices, attempt.experiment = worker.devices, planned.extra
        reset = None
        if attempt.outcome in FAILURES:
            log = self._with_memory_errors(worker, attempt, log)
            if (raw.death or raw.is_program) and not attempt.conclusive:
                reset = self._context.resets.hear(log, worker.lease, worker.slot)
        attempt.bystander = bool(reset and self._context.resets.excuses(reset, worker.lease, planned.case))
        attempt.bystander |= raw.is_void
        if raw.is_program:
            result = self._of_program(worker, planned, raw, attempt, log)
        else:
            result = self._of_test(worker, planned, raw, attempt, log, before)
        if raw.is_void:
            result = result._replace(bystander=True)
        elif reset and (attempt.bystander or reset.card in worker.lease.cards):
            result = result._replace(bystander=attempt.bystander, card=reset.card, event=reset)
        if raw.left_files:
            shutil.rmtree(worker.test_dir, ignore_errors=True)
            worker.test_dir.mkdir(parents=True, exist_ok=True)
        return attempt, result

    def record_passes(self, worker: Worker, cases: Sequence[Case], seconds: Sequence[float]) -> None:
        starts = accumulate(
            seconds, initial=self._epoch + max(worker.began, time.monotonic() - sum(seconds) - TICK)
        )
        self._journal.passes(
            Attempt(
                "passed", spent, round(start, 4), worker.devices, worker.number, worker.slot, test=case.key
            )
            for case, spent, start in zip(cases, seconds, starts, strict=False)
        )

    def release(self, case: Case) -> None:
        """Journals the attempt that was held back, now that it is believed."""
        if attempt := self._held.pop(case, None):
            self._journal.attempt(case.key, attempt)

    def withdraw(self, cases: Iterable[Case]) -> None:
        """Takes back the last attempt of each of these tests."""
        self._journal.withdraw([case.key for case in cases if not self._held.pop(case, None)])

    def record_findings(self, findings: Iterable[tuple[Case, Finding]]) -> None:
        for case, finding in findings:
            for key in sorted(self._moved.get(case, ())) if case in self._programs else [case.key]:
                self._journal.finding(key, finding)

    def _with_memory_errors(self, worker: Worker, attempt: Attempt, log: str) -> str:
        """The driver sends SIGBUS for poisoned GPU memory too, which only the card's counters tell apart."""
        if attempt.signal != "SIGBUS":
            return log
        before, now = self._memory_errors, uncorrectable_errors(self._context.host)
        for card in (card for card in sorted(worker.lease.cards) if now[card] > before[card]):
            rise = f"its count rose from {before[card]} to {now[card]}"
            log = f"An uncorrectable ECC error on card {card}: {rise}.\n{log}"
            before[card] = now[card]
        return log

    def _of_test(
        self,
        worker: Worker,
        planned: PlannedAttempt,
        raw: RawResult,
        attempt: Attempt,
        log: str,
        before: ProcessTests,
    ) -> AttemptSummary:
        failed, name = attempt.outcome in FAILURES, planned.case.key[0]
        signature = signature_of(log or raw.error) if log or raw.error else None
        attempt.conclusive |= bool(failed and signature and signature.kind == "sanitizer")
        attempt.worker, attempt.slot = worker.number, worker.slot
        attempt.signature = signature.name if signature else None
        attempt.may_be_the_card = failed and signature is not None and signature.blame == "device"
        if failed and not attempt.bystander:
            hung = attempt.outcome == "timeout" or (signature is not None and signature.kind == "gpu-hang")
            of_gpu = hung and (self._context.has_real_gpus or WAITS_FOR_GPU.search(log))
            is_late = signature is not None and signature.late
            if is_late or (of_gpu and not worker.waits_after_tests and self._context.stage.traits.lists):
                ran = before.of_worker[before.start : before.end][-_SUSPECTS if is_late else 0 :]
                earlier = (case.key for case, _ in ran if case is not planned.case)
                attempt.suspects = tuple(dict.fromkeys(earlier))
            self._context.had_fault_or_hang |= is_late or hung
        left_out = raw.absent or raw.declined or attempt.outcome == "skipped"
        unconfirmed = planned.is_first and left_out
        moves_on = raw.absent and (unconfirmed or bool(planned.case.groups))
        if unconfirmed:  # If the run ends before it is believed, the test must still run.
            self._held[planned.case] = attempt
        elif planned.kind != "control" and not moves_on:
            self._held.pop(planned.case, None)
            if failed:
                attempt.log = self._journal.logs.save(name, log)
                attempt.failures = self._journal.logs.save_failures(name, raw.failures)
                attempt.files = self._journal.logs.keep_files(name, worker.test_dir)
            elif attempt.outcome == "not-run" and log:
                attempt.log = self._journal.logs.save(name, log)
            self._journal.attempt(planned.case.key, attempt)
        red = {planned.case.key: [attempt]} if failed and not (attempt.bystander or moves_on) else {}
        ages = self._ages(planned, red)
        hopeless = attempt.conclusive or (signature is not None and not signature.retry)
        spoils_process = signature is not None and signature.effect != "ok" and not raw.keeps_worker
        return AttemptSummary(
            attempt.outcome,
            attempt.seconds,
            blame=signature.blame if signature and not hopeless else "test",
            hardware=signature is not None and signature.hardware,
            breaks_process=raw.breaks_process or spoils_process,
            may_rerun=raw.may_rerun and not hopeless,
            fatal_cause=_fatal_cause(attempt, signature),
            tolerated=self._tolerates(planned, red),
            old=ages == {"old"},
            known_flake=ages == {"known flake"},
            reason=(attempt.message or attempt.outcome) if left_out else "",
            absent=moves_on,
            began=attempt.phase != "setup",
        )

    def _listed(self, planned: PlannedAttempt, key: TestKey) -> ListedTest:
        program = self._programs.get(planned.case)
        return program.listed(key) if program else planned.case.listed

    def _ages(self, planned: PlannedAttempt, red: dict[TestKey, list[Attempt]]) -> set[Age]:
        """What `fail-on: new` makes of all the test's failures so far."""
        if planned.kind == "control" or not red:
            return set()
        rules, stage = self._context.rules, self._context.stage.name
        ages = self._ages_so_far.setdefault(planned.case, set())
        ages.update(rules.age_of(stage, self._listed(planned, key), one) for key in red for one in red[key])
        return ages

    def _tolerates(self, planned: PlannedAttempt, red: dict[TestKey, list[Attempt]]) -> bool:
        """Whether rules cover every failure of the test so far."""
        if planned.kind == "control" or not red:
            return False
        rules, stage = self._context.rules, self._context.stage.name
        answers = (rules.tolerates(stage, self._listed(planned, key), one) for key in red for one in red[key])
        if planned.case in self._untolerated or not all(answers):
            self._untolerated.add(planned.case)
        return planned.case not in self._untolerated

    def _of_program(
        self, worker: Worker, planned: PlannedAttempt, raw: RawResult, attempt: Attempt, log: str
    ) -> AttemptSummary:
        """Records a program's attempt. It is dear to run again, so only a device's fault steers a retry."""
        if planned.case not in self._programs:
            self._programs[planned.case] = Program(self._context, planned.case.key)
        red = [case for case in raw.cases or () if case.outcome in RED]
        outcome = "failed" if red and attempt.outcome == "passed" else attempt.outcome
        moves = hardware = False
        if outcome in FAILURES and not attempt.conclusive and not attempt.bystander:
            texts = [log, clip("\n".join(text for case in red for _, text in case.attempts))]
            blamed = [found for found in map(signature_of, texts) if found and found.blame == "device"]
            moves = bool(blamed) and any(
                lease.cards.isdisjoint(worker.lease.cards) for lease in self._context.leases
            )
            attempt.signature = blamed[0].name if moves else None
            hardware = moves and blamed[0].hardware
        failed = self._programs[planned.case].record(attempt, log, raw.cases, worker.test_dir)
        if moves:
            self._moved.setdefault(planned.case, set()).update(failed)
        result = AttemptSummary(outcome, attempt.seconds, "device" if moves else "test", hardware)
        ages = self._ages(planned, {} if attempt.bystander else failed)
        return result._replace(
            may_rerun=not attempt.conclusive,
            old=ages == {"old"},
            known_flake=ages - {"old"} == {"known flake"},
            tolerated=not attempt.bystander and self._tolerates(planned, failed),
        )


def _fatal_cause(attempt: Attempt, signature: Signature | None) -> str:
    if attempt.outcome == "timeout":
        return "a hang"
    if attempt.outcome in FAILURES and signature and signature.effect != "ok":
        return signature.name
    return (attempt.signal or "an exit") if attempt.outcome == "crashed" else ""
