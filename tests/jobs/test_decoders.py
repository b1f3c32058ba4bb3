"""A decoder is the user's own command, so its time and its output are bounded."""

import os

import pytest

from rocm_ci.jobs import live_rules
from rocm_ci.processes.commands import Stop
from support.journals import Concluded, Ran, rules_of, write_job

RED = [Ran(f"a.py::test_{n}", "crashed", files={"1-program.bin": b"\0fft"}) for n in range(3)]


def decoded(tmp_path, decoder):
    """How many of the red tests the rule tolerates, and the summary."""
    rule = f"- {{name: fft, tolerate: true, file: {{name: '*.bin', decoder: '{decoder}', text: fft}}}}"
    folder = tmp_path / "out"

    def decode(journal):
        live_rules.Decoders(journal, os.environ, Stop()).decode_all()

    run = Concluded(write_job(folder, RED, rules=rules_of(tmp_path, rule), during=decode))
    return sum(map(run.report.is_tolerated, run.report.tests)), run.console


def test_within_the_limits_every_file_is_decoded(tmp_path):
    assert decoded(tmp_path, "tail -c 3")[0] == 3


@pytest.mark.parametrize(
    ("limit", "value", "decoder", "tolerated", "said"),
    [
        ("FILE_SECONDS", 0.2, "echo fft; sleep 600", 0, "timed out after"),
        ("OUTPUT_LIMIT", 2**20, "yes fft", 0, "SIGXFSZ"),
        ("TOTAL_SECONDS", -1, "tail -c 3", 0, "Not every kept file was decoded"),
        ("FILES_BUDGET", 4, "tail -c 3", 2, "Not every kept file was decoded"),
    ],
)
def test_past_a_limit_the_tests_stay_red(tmp_path, monkeypatch, limit, value, decoder, tolerated, said):
    monkeypatch.setattr(live_rules, limit, value)
    count, summary = decoded(tmp_path, decoder)
    assert count == tolerated
    assert said in summary
