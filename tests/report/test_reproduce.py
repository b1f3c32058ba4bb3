"""The commands that reports give are pasted into a shell, and a cancelled test keeps its evidence."""

import os
import signal
import subprocess
import sys
import time

import pytest

from rocm_ci.config.source import Inputs
from rocm_ci.journal.records import Finding
from rocm_ci.report.reproduce import explain_command, reproduce
from rocm_ci.settings.values import parse_variables
from support import private_docker
from support.journals import Concluded, Ran, write_job
from support.project import ROOT

ODD = "t.py::test_it[it's $(odd) *\n\x1b é]"


def paste(command, **options):
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, **options)


def words_of(command):
    show = 'show() { printf "%s\\0" "$@"; }; '
    return paste(f"{show}show {command}", check=True).stdout.split("\0")[:-1]


def test_the_pasted_command_fails_as_the_job_did_and_leaves_its_results(project):
    files = {
        "nightly.yml": "modes: [main]\nenv: {A: '1'}\nstages: {unit: {pytest: ., workers: 1}}",
        "pytest.ini": "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = 1",
        "test_a.py": """
            import os, pytest
            @pytest.mark.parametrize("text", ["a\\nb"])
            def test_a(text): assert os.getenv("A", "") + os.getenv("B", "") != "12"
        """,
    }
    flags = ("--config", "nightly.yml", "--env", "B=2", "--image", "unused", "--python", sys.executable)
    run = project.write(files).cli("run", *flags)
    assert run.totals == {"failed": 1}, run
    before = (run.folder / "journal.jsonl").read_bytes()
    again = paste(run.results["causes"][0]["reproduce"], cwd=project.path, env=project.environment())
    assert again.returncode == 1 and "\n1 failed. " in again.stdout, again
    assert (run.folder / "journal.jsonl").read_bytes() == before


def test_a_container_has_the_jobs_own_options_and_any_id_stays_one_word(tmp_path):
    stage = {"unit": {"reproduce": ("rocm-ci", "test", "--test", "{test}")}}
    write_job(tmp_path, [Ran(ODD, "failed")], stage=stage, image="dev:6", container_options=("-e", "A=$b c"))
    report = Concluded(tmp_path).report
    [test] = report.tests
    words = words_of(reproduce(test))
    assert words[:5] == ["docker", "run", "--rm", "-e", "A=$b c"]
    assert words[-5:] == ["dev:6", "rocm-ci", "test", "--test", ODD]
    test.finding = Finding("passed in a fresh process", "")
    assert words_of(explain_command(test, report.results)) == [
        "rocm-ci",
        "explain",
        str(tmp_path),
        "--test",
        ODD,
    ]


@pytest.mark.full
def test_the_pasted_command_runs_in_a_real_container_with_the_jobs_options(project, tmp_path):
    suite = "import os\ndef test_a(): assert not os.path.exists('/dev/odd'), 'in the container'"
    run = project.write({"test_a.py": suite}).cli("test", "--workers", 1)
    [test] = Concluded(run.folder).report.tests
    volumes = [f"--volume={path}:{path}:ro" for path in {"/usr", str(ROOT), sys.prefix, sys.base_prefix}]
    options = ("--network=none", "--device=/dev/null:/dev/odd", f"--env=PATH={sys.prefix}/bin:/usr/bin")
    test.job.first.image, test.job.first.container_options = "fake-rocm:test", (*options, *volumes)
    with private_docker.daemon(tmp_path) as docker:
        private_docker.import_image(docker, tmp_path / "image", "fake-rocm:test")
        path = f"{private_docker.UNPACKED}/usr/bin{os.pathsep}{os.environ['PATH']}"
        env = {"PATH": path, "DOCKER_HOST": f"unix://{tmp_path}/docker.sock"}
        again = paste(reproduce(test), cwd=project.path, env=env)
    assert (run.code, again.returncode) == (0, 1) and "in the container" in again.stdout, again


@pytest.mark.parametrize("value", ["", " a ", "a\nb", "'a'", '"a"', "$B"])
def test_a_variable_comes_back_as_it_was_given(value):
    [flag] = Inputs(env=(("A", value),)).flags()
    assert parse_variables(flag.removeprefix("--env=")) == (("A", value),)


def test_a_test_that_was_running_at_cancellation_has_its_time_and_stack(project):
    suite = "import time\ndef stuck(): open('began', 'w').close(); time.sleep(60)\ndef test_a(): stuck()"
    process = project.write({"test_a.py": suite}).start("test", "--workers", 1)
    while process.poll() is None and not (project.path / "began").exists():
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    run = project.finish(process)
    [attempt] = run.test("test_a")["attempts"]
    assert attempt["outcome"] == "not-run" and attempt["seconds"] > 0
    assert "in stuck" in run.log("test_a")
