"""`rocm-ci run` with no config: the two default stages."""

import pytest

HOST = {"ROCM_CI_SYSROOT": "4xmi300x"}
SUITE = """
    import os, pytest
    GPUS = os.environ["ROCR_VISIBLE_DEVICES"].split(",")
    def test_single(): assert len(GPUS) != 1
    @pytest.mark.slow
    @pytest.mark.multiaccelerator
    def test_slow(): assert 0
    @pytest.mark.multiaccelerator
    def test_multi(): assert len(GPUS) == 4
"""


def test_both_stages_run_and_select_after_the_project_s_own_marks(project):
    ini = "[pytest]\naddopts = --strict-markers -m 'not slow'\nmarkers = slow"
    done = project.write({"test_a.py": SUITE, "pytest.ini": ini}).cli("run", "--python", "python", env=HOST)
    assert done.code == 1
    assert [(test["stage"], test["id"], test["outcome"]) for test in done.results["tests"]] == [
        ("single-gpu", "test_a.py::test_single", "failed"),
        ("multi-gpu", "test_a.py::test_multi", "passed"),
    ]
    names = {"journal.jsonl", "results.json", "junit.xml", "crashed_tests.jsonl", "summary.md", "report.html"}
    assert {path.name for path in done.folder.iterdir()} == {*names, "history.json", "logs"}


@pytest.mark.full
def test_an_empty_multi_gpu_stage_points_at_the_skips(project):
    source = "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('needs two devices')"
    done = project.write({"test_a.py": source}).cli("run", "--python", "python", "--stage", "single-gpu")
    assert "needs two devices" not in (done.folder / "summary.md").read_text()
    done = project.cli("run", "--python", "python")
    assert done.code == 0
    assert "needs two devices" in (done.folder / "summary.md").read_text()


@pytest.mark.full
def test_narrowing_to_a_test_that_does_not_exist_is_never_green(project):
    project.write({"test_a.py": "def test_a(): pass\ndef test_ab(): assert 0"})
    for stage in ([], ["--stage", "single-gpu"]):
        assert project.cli("run", "--python", "python", *stage, "--test", "test_a.py::test_b").code == 3
    assert project.cli("run", "--python", "python", "--test", "test_a.py::test_a").totals == {"passed": 1}


def test_a_stage_whose_need_is_red_is_not_run_until_that_is_mended(project):
    config = """
        stages:
          smoke: {run: test -e mended}
          empty: {pytest: -k nothing, allow-empty: true, workers: 1}
          suite: {pytest: ., needs: smoke, workers: 1}
    """
    project.write({".github/rocm-ci.yml": config, "test_a.py": "def test(): pass"})
    done = project.cli("run", "--python", "python")
    assert (done.code, done.outcomes) == (1, {"smoke": "failed", "suite": "not-run"})
    done = project.write({"mended": ""}).cli("rerun", "rocm-ci-results")
    assert (done.code, done.outcomes) == (0, {"smoke": "flaky", "test_a.py::test": "passed"})


def test_a_configured_stage_that_selects_nothing_is_unsound(project):
    config = "stages:\n  all: {pytest: ., workers: 1}\n  none: {pytest: -k nothing, workers: 1}"
    project.write({".github/rocm-ci.yml": config, "test_a.py": "def test(): pass"})
    done = project.cli("run", "--python", "python")
    assert done.code == 3
    assert "allow-empty" in done.red_problems[0]


def test_a_runner_short_of_gpus_is_refused_before_the_build(project):
    project.write({".github/rocm-ci.yml": "build: touch built\nmin-gpus: 8"})
    done = project.cli("run", "--python", "python", env={**HOST, "RUNNER_NAME": "small-box"})
    assert done.code == 3
    assert "small-box" in done.stderr
    assert not (project.path / "built").exists()


def test_wrong_flags_exit_2_before_anything_runs(project):
    for flags in (["--shard", "3/2"], ["--workers", "0"], ["--timeout", "soon"], ["--python", "nowhere"]):
        done = project.cli("test", *flags)
        assert done.code == 2
        assert flags[0] in done.stderr
        assert not done.folder.exists()
