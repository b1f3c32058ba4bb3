"""`rocm-ci plan`, and how flags lead to the plan of one job."""

import argparse
import json
import re
import sys
from dataclasses import fields

import jsonschema
import pytest
import yaml

from rocm_ci.cli.flags import inputs_from
from rocm_ci.cli.jobs import configured_plan, run_flags
from rocm_ci.config import keys
from rocm_ci.config.source import INPUTS, Inputs
from rocm_ci.errors import UsageError
from support.configs import CONFIG, matrix
from support.hosts import write_host
from support.project import ROOT

pytestmark = pytest.mark.usefixtures("in_empty_repository")

RUNNING = f"{sys.version_info.major}.{sys.version_info.minor}"


def parse(*flags):
    parser = argparse.ArgumentParser()
    run_flags(parser)
    return parser.parse_args(flags)


def job_plan(config, *flags):
    CONFIG.write_text(config)
    return configured_plan(parse(*flags))[0]


def test_every_input_has_a_flag_that_means_the_same():
    assert [field.name.replace("_", "-") for field in fields(Inputs)] == list(INPUTS)
    assert inputs_from(parse()) == Inputs()
    for name in INPUTS:
        value = "A=1" if name == "env" else "1"
        assert inputs_from(parse(f"--{name}={value}")) == Inputs.from_strings({name: value}) != Inputs()
    repeated = parse("--stage", "a", "--stage", "b,c", "--test", "t.py::x[1, 2]", "--require-gpus")
    assert inputs_from(repeated) == Inputs(
        stages=("a", "b", "c"), tests=("t.py::x[1, 2]",), require_gpus=True
    )


def test_a_local_job_has_all_stages_and_requires_gpus_only_when_told():
    config = "modes: [a, b]\nstages: {x: {pytest: , shards: 4}, y: {run: z, runner: big}}"
    plan = job_plan(config, "--mode", "b")
    assert (plan.job_id().title, plan.require_gpus, plan.narrowed) == ("b (x, y)", False, False)
    assert job_plan("require-gpus: true").require_gpus
    plan = job_plan(config, "--stage", "x", "--shard", "2/4")
    assert (plan.job_id().title, plan.narrowed) == ("a (x, shard 2/4)", True)
    with pytest.raises(UsageError, match="their tests, not y"):
        job_plan(config, "--shard", "1/2")
    with pytest.raises(UsageError, match="runs one mode"):
        job_plan(config, "--mode", "a,b")


def test_without_a_mode_the_one_for_the_running_python_is_chosen():
    assert job_plan("").mode == f"py{RUNNING}"
    modes = f"modes: {{asan: {{python: '{RUNNING}'}}, py3.1: , fits: {{python: '{RUNNING}'}}}}"
    assert job_plan(modes).mode == "fits"
    assert job_plan("modes: [asan, py3.1, py3.2]").mode == "py3.1"


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_without_a_mode_the_given_python_decides(tool, version):
    assert job_plan("", "--python", str(tool(f"python{version}"))).mode == f"py{version}"


def test_flags_are_from_where_the_command_starts_and_settings_from_the_working_directory(project):
    write_host("4xmi300x", project.path / "host")
    config = """
    working-directory: sub
    setup: touch made
    secrets: {secret-1: {file: key}}
    stages: {a: {run: test -e made -a -e key && cp file j.xml, junit: j.xml}}
    """
    project.write({str(CONFIG): config, "sub/file": '<testsuite><testcase name="t"/></testsuite>'})
    (project.path / "python").symlink_to(sys.executable)
    env = {"ROCM_CI_SYSROOT": "host", "ROCM_CI_SECRET_1": "hunter2hunter2"}
    done = project.cli("run", "--python", "./python", "--out", "out", env=env)
    assert (done.code, done.test("t")["attempts"][0]["devices"]) == (0, ["0"])


def test_the_build_command_plans_what_the_workflows_build_job_does():
    [build] = matrix("modes: py3.12\nbuild: {run: x, wheels: y, runner: cpu, python: 3.13}").builds
    assert configured_plan(parse("--mode", "py3.12"), building=True)[0] == build.plan


def test_plan_prints_the_matrix(project):
    project.write(
        {str(CONFIG): "modes: py3.12\nstages: {a: {pytest: -m 'not slow'}, b: {run: ctest, gpus: 0}}"}
    )
    run = project.cli("plan", "--image", "rocm/dev", "--runner", "box")
    assert (run.code, run.stderr) == (0, "")
    assert run.stdout.splitlines() == [
        ".github/rocm-ci.yml: 1 job",
        "",
        "py3.12 (a, b)",
        "  on box; in rocm/dev; Python 3.12",
        "  a: pytest -m 'not slow'  [1 GPU each]",
        "  b: ctest  [no GPU]",
    ]
    jobs = json.loads(project.cli("plan", "--json", "--shards", "2").stdout)["jobs"]
    assert [job["plan"]["shard"] for job in jobs] == [[1, 2], [2, 2], None]


@pytest.mark.parametrize("command", ["plan", "run"])
def test_a_wrong_config_exits_2_before_anything_runs(project, command):
    run = project.write({str(CONFIG): "setup: touch ran\ninstal: x"}).cli(command)
    assert (run.code, run.stdout) == (2, "")
    assert run.stderr == "rocm-ci: .github/rocm-ci.yml:2: unknown key 'instal'. Did you mean 'install'?\n"
    assert [path.name for path in project.path.iterdir()] == [".github"]


def test_a_wrong_flag_exits_2_with_the_cure(project):
    run = project.cli("plan", "--shards", "two")
    assert (run.code, "--shards: 'two' does not fit. Write a whole number" in run.stderr) == (2, True)


def test_the_published_schema_is_current_and_accepts_the_projects_own_configs(project):
    printed = project.cli("plan", "--schema").stdout
    assert printed == (ROOT / "docs/rocm-ci.schema.json").read_text(), "run: make docs"
    jsonschema.Draft7Validator.check_schema(json.loads(printed))
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    snippets = re.findall(r"```yaml\n(# \.github/rocm-ci\.yml\n.*?)```", pages, re.DOTALL)
    assert snippets
    for text in [*snippets, *(path.read_text() for path in ROOT.glob("examples/*/.github/rocm-ci.yml"))]:
        jsonschema.validate(yaml.safe_load(text), json.loads(printed))


def test_the_manual_names_every_key():
    page = (ROOT / "docs/configuration.md").read_text().partition("\n## Modes")[0]
    documented = {
        key for row in re.findall(r"(?m)^\| (`.*?) \|", page) for key in re.findall(r"`(.*?)`", row)
    }
    assert documented == {*keys.TOP_KEYS, *keys.MODE_KEYS, *keys.STAGE_KEYS, *keys.BUILD_KEYS, "skip"}
