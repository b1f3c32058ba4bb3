"""Keeps a stage off sick cards: runs the project's probe, and takes the cards that fail out of use."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from rocm_ci.gpus.describe import card_evidence
from rocm_ci.gpus.leases import Lease, plan_leases
from rocm_ci.gpus.sysroot import is_locked, wait_for_driver
from rocm_ci.processes.commands import Completed, bash, run_command
from rocm_ci.runner.context import StageContext
from rocm_ci.runner.resets import reset_card
from rocm_ci.scheduling.messages import TakeOutOfUse
from rocm_ci.text import one_line
from rocm_ci.words import slug


def healthy_leases(context: StageContext) -> list[Lease]:
    """The stage's leases, on cards that pass the probe. Raises `UnsoundError` when too few are left."""
    while True:
        leases = plan_leases(context.host, context.stage, context.cards.out_of_use, context.plan.require_gpus)
        cards = sorted({card for lease in leases for card in lease.cards} - context.cards.probed)
        if not context.plan.probe or not cards or context.stop.reason:
            return leases
        with ThreadPoolExecutor(len(cards)) as threads:
            probes = list(threads.map(partial(probe, context), cards))
        for card, done in zip(cards, probes, strict=True):
            if judge_probe(context, card, done):
                context.cards.probed.add(card)


def probe(context: StageContext, card: str) -> Completed:
    """Runs the project's probe on one card. Safe to call from a thread."""
    assert context.plan.probe
    gpu = next(gpu for gpu in context.host.gpus if gpu.card == card)
    home = context.scratch / f"probe-{slug(card)}"
    env = context.environment(
        Lease((gpu.index,), frozenset({card}), shared=True, pin=context.stage.pin), home, home
    )
    limit = context.plan.probe_timeout * context.project.time_factor
    directory = Path(context.journal.execution.directory)
    for _ in range(2):
        wait_for_driver(context.host.files, lambda: context.stop.reason)
        done = run_command(bash(context.plan.probe), env=env, stop=context.stop, limit=limit, cwd=directory)
        if done.ok or not _met_a_reset(context, card, done):
            break
    return done


def _met_a_reset(context: StageContext, card: str, done: Completed) -> bool:
    """Whether a probe may have failed only because another card was reset meanwhile."""
    return reset_card(context.host, done.output) not in (None, card) or is_locked(context.host.files)


def judge_probe(context: StageContext, card: str, done: Completed) -> bool:
    healthy = done.ok or done.stopped
    if not healthy:
        _take_out(context, card, f"its probe {done.ending}", done.output)
    return healthy


def take_out_of_use(context: StageContext, order: TakeOutOfUse) -> None:
    tests = [case.key[0] for case in order.witnesses]
    why = order.difference or f"{len(tests)} different tests failed on it that pass elsewhere"
    _take_out(context, order.card, one_line(why, 600), "\n".join(tests))


def _take_out(context: StageContext, card: str, why: str, log: str) -> None:
    if card in context.cards.out_of_use:
        return
    context.cards.out_of_use.add(card)
    indices = ",".join(str(gpu.index) for gpu in context.host.gpus if gpu.card == card)
    name = f"GPU {indices} (card {card}) on {context.host.name}"
    message = f"{name} was taken out of use: {why}. Have the card checked."
    context.display.say(message)
    context.journal.problem(
        "card", message, "warning", log=f"{message}\n{log}\n{card_evidence(context.host, card)}"
    )
