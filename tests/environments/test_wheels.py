from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.environments.wheels import choose
from rocm_ci.errors import UnsoundError
from support.builds import OUR_VERSION, configure, write_wheel

OURS = f"py{OUR_VERSION.replace('.', '')}-none-any"
FOREIGN = "cp27-cp27mu-win32"
BUILD = {"run": "mkdir -p dist; cp made/*.whl dist; echo built >> builds", "wheels": "dist/*.whl"}


def expect(module, origin):
    return {"check": f"python -c 'import {module}; assert {module}.ORIGIN == \"{origin}\"'"}


def test_wheels_are_built_once_and_the_one_that_fits_replaces_the_images_copy(project):
    version = pytest.importorskip("importlib.metadata").version("iniconfig")
    for tag in (OURS, "py3-none-any", FOREIGN):
        write_wheel(project.path / "made", "iniconfig", tag, version=version)
    configure(project, expect("iniconfig", OURS), build=BUILD, install='test -f "$ROCM_CI_WHEELS"/*.whl')
    built = project.cli("build", "--out", "built")
    assert built.code == 0, built
    assert [path.name for path in built.folder.iterdir()] == ["wheels"]
    run = project.cli("run", "--wheels", "built/wheels")
    assert run.code == 0, run
    assert (project.path / "builds").read_text() == "built\n"


@pytest.mark.full
def test_a_job_that_the_wheels_do_not_fit_builds_its_own(project):
    write_wheel(project.path / "handed", "mine", FOREIGN)
    write_wheel(project.path / "made", "mine", origin="here")
    run = configure(project, expect("mine", "here"), build=BUILD).cli("run", "--wheels", "handed")
    assert run.code == 0 and "does not fit" in run.stdout, run


def test_a_job_builds_its_own_if_one_package_does_not_fit(project):
    write_wheel(project.path / "handed", "mine", FOREIGN)
    write_wheel(project.path / "handed", "other")
    build = {**BUILD, "run": "exit 7"}
    run = configure(project, {"unit": "true"}, build=build).cli("run", "--wheels", "handed")
    assert run.code == 3 and "status 7" in run.red_problems[0], run


def test_a_build_whose_wheels_do_not_fit_is_unsound(project):
    write_wheel(project.path / "made", "mine", FOREIGN)
    run = configure(project, {"unit": "true"}, build=BUILD).cli("run")
    assert run.code == 3 and f"does not fit Python {OUR_VERSION}" in run.red_problems[0]


def test_missing_wheels_are_unsound(project):
    (project.path / "handed").mkdir()
    run = configure(project, {"unit": "true"}, build=BUILD).cli("run", "--wheels", "handed")
    assert run.code == 3 and "no wheels in" in run.red_problems[0]


def test_a_failed_build_leaves_results_that_tell_why_and_no_older_wheel(project):
    write_wheel(project.path / "made", "mine")
    assert configure(project, {"unit": "true"}, build=BUILD).cli("build").code == 0
    write_wheel(project.path / "rocm-ci-results/wheels", "theirs")
    configure(project, {"unit": "true"}, build={**BUILD, "run": "echo 'a.cc:7:1: error: no hip'; exit 1"})
    run = project.cli("build")
    assert run.code == 3 and "no hip" in run.stderr
    assert len(run.red_problems) == 1 and "no hip" in run.red_problems[0]
    assert [path.name for path in (run.folder / "wheels").iterdir()] == ["theirs-1.0-py3-none-any.whl"]


def test_a_wheel_from_an_earlier_build_does_not_count(project):
    write_wheel(project.path / "dist", "mine")
    run = configure(project, {"unit": "true"}, build={**BUILD, "run": "true"}).cli("build")
    assert run.code == 3 and "older than the build" in run.red_problems[0]


def test_build_needs_a_config_that_names_wheels(project):
    run = configure(project, {"unit": "true"}, build="true").cli("build")
    assert run.code == 2 and "wheels" in run.stderr


def test_two_versions_of_one_package_are_refused():
    with pytest.raises(UnsoundError, match=r"1\.0 and 2\.0"):
        choose([Path("a-1.0-py3-none-any.whl"), Path("a-2.0-py2.py3-none-any.whl")], ["py3-none-any"])


TAGS = st.sampled_from(["cp312-cp312-linux", "cp311-abi3-linux", "py3-none-any", FOREIGN])


@given(st.sets(st.tuples(st.sampled_from("abc"), TAGS)), st.lists(TAGS))
def test_each_package_gets_its_best_wheel_or_is_a_misfit(wheels, supported):
    fitting, misfits = choose([Path(f"{name}-1-{tag}.whl") for name, tag in wheels], supported)
    for name in {name for name, _ in wheels}:
        best = [f"{name}-1-{tag}.whl" for tag in supported if (name, tag) in wheels][:1]
        assert [wheel.name for wheel in fitting if wheel.name[0] == name] == best
        assert any(wheel.name[0] == name for wheel in misfits) == (not best)
