"""The report action, which is the gate."""

from rocm_ci.cli.common import make_display
from rocm_ci.cli.conclude import conclude
from rocm_ci.github import artifacts, gate, verdict
from rocm_ci.github.record import RECORD_FILE, RunRecord, Subject
from rocm_ci.github.settings import Settings
from rocm_ci.github.step import PRIVILEGED_EVENTS, Step, set_outputs
from rocm_ci.results.folder import claim
from rocm_ci.results.history import History


def report(step: Step) -> int:
    name, states = Settings.of(step).name, gate.job_states(step.input("job-results"))
    record = RunRecord.parse(step.input("record")) if step.input("record") else None
    out = step.outbox / "report"
    with claim(out):
        delivered, history = gate.gather(step, out, name, record, states)
        merged = conclude(out, make_display(), expect_all_shards=True, history=History.load(history))
    verdict.write_words(merged)
    if record:
        record.save(out / RECORD_FILE)
    set_outputs(
        {
            "verdict": merged.verdict,
            "totals": merged.totals,
            "artifact": f"{artifacts.report_stem(name)}{step.run.attempt}",
            "path": out,
            "job-artifacts": delivered,
            "history-key": verdict.stage_history(step, record, merged) if record else "",
        }
    )
    verdict.show(merged)
    if record and not record.narrowed:
        verdict.post(step, name, record.subject, merged)
    elif not record and "plan" in states and step.event_name not in ("workflow_dispatch", *PRIVILEGED_EVENTS):
        # The plan failed. A dispatch may have been narrowed or refused, so it has nothing to say.
        verdict.post(step, name, Subject.of_event(step), merged)
    return merged.exit_code
