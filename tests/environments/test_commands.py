"""`setup`, `build` and `install`."""

import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.environments.shell import decisive_line
from rocm_ci.settings.values import expand
from support.builds import FOUR_GPUS, OUR_VERSION, configure, is_alive
from support.processes import wait_until


def test_commands_run_in_order_with_the_modes_facts(project):
    same = '$(test "$ROCM_CI_PYTHON" = "$(command -v python)" && echo same)'
    facts = f"$ROCM_CI_MODE $ROCM_CI_PYTHON_VERSION $ROCM_CI_ARCH $JOBS {same}"
    steps = {name: f"echo {name} {facts} >> log" for name in ("setup", "build", "install")}
    configure(project, {"stage": f"echo stage {facts} >> log"}, env={"JOBS": "8"}, **steps)
    assert project.cli("run", env=FOUR_GPUS).code == 0
    assert (project.path / "log").read_text().splitlines() == [
        f"{name} plain {OUR_VERSION} gfx942 8 same" for name in ("setup", "build", "install", "stage")
    ]


@pytest.mark.parametrize(
    "ending",
    [
        "",
        pytest.param("exit 0", marks=pytest.mark.full),
        pytest.param("trap 'echo bye' EXIT", marks=pytest.mark.full),
    ],
)
def test_what_setup_exports_reaches_every_stage(project, ending):
    setup = f"""
        export SDK='/opt/my sdk' LINES_OF=$'one\\ntwo' FLAGS="$FLAGS --from-setup" PATH="/usr/bin:$PATH"
        unset UNWANTED; LOCAL=1; cd /
        {ending}
    """
    check = """
        test "$SDK|$LINES_OF|$FLAGS|$LIB|${UNWANTED-gone}|${LOCAL-gone}" = \\
            $'/opt/my sdk|one\\ntwo|--from-config --from-setup|/opt/my sdk/lib|gone|gone'
        test -d .github && test "$(command -v python3)" = "$VIRTUAL_ENV/bin/python3"
    """
    env = {"FLAGS": "--from-config", "LIB": "$SDK/lib"}
    configure(project, {"first": check, "second": check}, setup=setup, build=check, env=env)
    run = project.cli("run", env={"UNWANTED": "1"})
    assert (run.code, run.totals) == (0, {"passed": 2}), run


def test_a_failed_build_is_unsound_and_shows_its_decisive_line(project):
    project.write({"broken.c": "int main(void) { return undeclared; }\n"})
    build = "seq 3000; cc broken.c || { seq 3000; echo 'make: *** Error 1'; exit 2; }"
    configure(project, {"unit": "touch ran"}, build=build, install="touch ran")
    run = project.cli("run")
    assert (run.code, run.outcomes) == (3, {"unit": "not-run"})
    assert "| int main(void) { return undeclared; }" in (run.folder / "summary.md").read_text()
    assert "broken.c:1:25: error:" in run.red_problems[0]
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize("step", ["setup", "install"])
def test_a_failure_in_the_middle_of_a_script_counts(project, step):
    run = configure(project, {"unit": "true"}, **{step: "false | cat\ntrue"}).cli("run")
    assert run.code == 3 and step in run.red_problems[0].lower()


@pytest.mark.parametrize("ending", [pytest.param(signal.SIGTERM, marks=pytest.mark.full), signal.SIGKILL])
def test_a_job_that_is_ended_during_its_build_leaves_nothing(project, tmp_path, ending):
    build = 'echo "$VIRTUAL_ENV" > venv; sleep 600 & echo $! > pid.new; mv pid.new pid; wait'
    configure(project, {"unit": "true"}, build=build, secrets={"secret-1": {"file": "rbe.key"}})
    process = project.start("run", env={"ROCM_CI_SECRET_1": "the key itself", "TMPDIR": tmp_path})
    wait_until((project.path / "pid").exists)
    venv = tmp_path / (project.path / "venv").read_text().strip()
    assert venv.is_dir() and (project.path / "rbe.key").exists()
    process.send_signal(ending)
    run = project.finish(process)
    assert run.code == (3 if ending == signal.SIGTERM else -ending)
    wait_until(lambda: not venv.exists() and not (project.path / "rbe.key").exists(), 10)
    wait_until(lambda: not is_alive((project.path / "pid").read_text().strip()), 10)


def test_a_finished_job_leaves_only_its_results(project, tmp_path):
    (tmp_path / "temp").mkdir()
    configure(project, {"unit": 'test -f "$ROCM_CI_TEMP/built"'}, build='touch "$ROCM_CI_TEMP/built"')
    assert project.cli("run", env={"TMPDIR": tmp_path / "temp"}).code == 0
    assert not list((tmp_path / "temp").iterdir())
    assert {path.name for path in project.path.iterdir()} == {".github", "rocm-ci-results"}


@pytest.mark.full
def test_a_project_file_named_like_a_standard_module_does_no_harm(project, tool):
    configure(project, {"unit": "true"}).write({"json.py": "1 / 0", "venv.py": "1 / 0"})
    command = [tool("rocm-ci"), "run"]  # `python -m rocm_ci` would itself import them.
    assert subprocess.run(command, cwd=project.path, env=project.environment()).returncode == 0


def test_variables_are_expanded_once_and_in_order():
    values = {"A": "$HOME/a", "B": "${A}b:$MISSING:$$HOME:$1:$", "HOME": "$TRICKY"}
    assert expand(values, {"HOME": "/h", "TRICKY": "$HOME"}) == {
        "A": "/h/a",
        "B": "/h/ab::$HOME:$1:$",
        "HOME": "$HOME",
    }


@given(st.text())
def test_any_text_can_be_escaped(text):
    assert expand({"A": text.replace("$", "$$")}, {"A": "x"}) == {"A": text}


def test_the_decisive_line_is_the_cause_and_not_its_echo():
    pip = (
        "error: subprocess-exited-with-error\n  ModuleNotFoundError: No module named 'torch'\nnote: see above"
    )
    assert "torch" in decisive_line(pip)
    assert decisive_line("one\nlast\n\n") == "last"
