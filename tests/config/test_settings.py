"""What a config and its inputs resolve to."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.frameworks.pytest.framework import join_pytest_arguments
from rocm_ci.plan import BazelOptions, JobPlan, Secret
from rocm_ci.settings.values import expand
from support.configs import CONFIG, matrix, plans, refusal, stages, titles

pytestmark = pytest.mark.usefixtures("in_empty_repository")

RULES = "- {name: fft, log: some text}\n"


def test_no_config_gives_five_modes_with_two_stages():
    jobs = matrix(image="rocm/dev-ubuntu-24.04").jobs
    assert [(job.plan.mode, job.plan.python, job.plan.sanitizer) for job in jobs] == [
        ("py3.11", "3.11", None),
        ("py3.12", "3.12", None),
        ("py3.13", "3.13", None),
        ("py3.14", "3.14", None),
        ("asan", "3.11", "address"),
    ]
    for job in jobs:
        assert job.runner == ("linux-x86-64-4gpu-amd-gfx942",)
        assert job.container_options == (
            "--device=/dev/kfd --device=/dev/dri --group-add video "
            "--cap-add=SYS_PTRACE --security-opt seccomp=unconfined --shm-size 16G"
        )
        assert (job.plan.require_gpus, job.plan.sanitizer_required, job.plan.narrowed) == (True, False, False)
        assert [(s.name, s.gpus, s.multi_gpu_marked, s.allow_empty) for s in job.plan.stages] == [
            ("single-gpu", 1, False, True),
            ("multi-gpu", "all", True, True),
        ]


def test_each_kind_of_stage():
    Path(".github/rules.yml").write_text(RULES)
    [job] = matrix("""
        modes: {asan: {python: "3.11", sanitizer: address}}
        stages:
          single-gpu: {pytest: -m "not multiaccelerator" tests, timeout: 600, reruns: 2}
          native: {run: ctest --output-junit ctest.xml, junit: ctest.xml}
          targets: {bazel: //tests/..., wrapper: ci/bazel.sh -v, startup: --bazelrc=a, ignore-file: skip.txt}
        known-issues: .github/rules.yml
    """).jobs
    single, native, targets = job.plan.stages
    assert single.args == ("-m", "not multiaccelerator", "tests")
    assert (single.timeout, single.reruns, single.allow_empty, single.multi_gpu_marked) == (
        600,
        2,
        False,
        None,
    )
    assert (native.kind, native.command, native.junit) == (
        "run",
        "ctest --output-junit ctest.xml",
        ("ctest.xml",),
    )
    assert (targets.kind, targets.args) == ("bazel", ("//tests/...",))
    assert targets.bazel == BazelOptions(("ci/bazel.sh", "-v"), ("--bazelrc=a",), "skip.txt")
    assert (job.plan.known_issues, job.plan.sanitizer_required) == (".github/rules.yml", True)
    assert msgspec.convert(json.loads(json.dumps(job.plan.to_json())), JobPlan) == job.plan


@pytest.mark.parametrize(
    ("key", "read"),
    [
        ("image", lambda job: job.image),
        ("runner", lambda job: job.runner[0]),
        ("container-options", lambda job: job.container_options),
        ("build", lambda job: job.plan.build),
        ("install", lambda job: job.plan.install),
    ],
)
def test_a_mode_wins_over_an_input_which_wins_over_the_config(key, read):
    config = f"{key}: top\nmodes: {{plain: {{}}, special: {{{key}: own}}}}"
    assert [read(job) for job in matrix(config).jobs] == ["top", "own"]
    assert [read(job) for job in matrix(config, **{key: "input"}).jobs] == ["input", "own"]


def test_empty_inputs_change_nothing():
    config = "image: i\nshards: 2\ntimeout-minutes: 30\nrequire-gpus: false"
    assert matrix(config, image="", shards=0, timeout_minutes="0", require_gpus=" ", modes="") == matrix(
        config
    )
    job = matrix(config, timeout_minutes=5, require_gpus=True).jobs[0]
    assert (job.timeout_minutes, job.plan.require_gpus) == (5, True)
    assert not matrix("require-gpus: true", require_gpus="false").jobs[0].plan.require_gpus


def test_a_modes_name_implies_its_python_and_sanitizer():
    found = plans("""
        python: 3.13
        modes: {py3.10: , py3.12-rocm7: {}, py3.11: {python: 3.11.9}, asan: {install: x}, other: }
    """)
    assert {name: plan.python for name, plan in found.items()} == {
        "py3.10": "3.10",
        "py3.12-rocm7": "3.12",
        "py3.11": "3.11.9",
        "asan": "3.13",
        "other": "3.13",
    }
    assert [name for name, plan in found.items() if plan.sanitizer] == ["asan"]
    assert plans("modes: {asan: {sanitizer: none}}")["asan"].sanitizer is None
    assert list(plans("python: 3.10")) == ["py3.10"]


@pytest.mark.parametrize(
    ("name", "python", "sanitizer"),
    [
        ("py3.12-asan", "3.12", "address"),
        ("asan_py3.13t", "3.13t", "address"),
        ("ASAN", "3.11", "address"),
        ("py312", "3.12", None),
        ("py3.12-no-asan", "3.12", None),
        ("rocm-3.10", None, None),
    ],
)
def test_every_word_of_a_modes_name_keeps_its_promise(name, python, sanitizer):
    plan = plans(f"modes: [{name}]")[name]
    assert (plan.python, plan.sanitizer) == (python, sanitizer)


def test_a_mistyped_version_in_a_modes_name_is_refused():
    assert "rocm-ci.yml:1: modes: 'py3.1O' names no Python" in refusal("modes: [py3.1O]")
    assert plans("modes: {py3.x: {python: 3.14}}")["py3.x"].python == "3.14"


def test_a_mode_changes_single_stages():
    found = plans("""
        modes:
          plain:
          asan:
            allow-failure: true
            bazel-args: --config=asan
            stages:
              unit: {args: -x, exclude: tests/b.py, timeout: 1h}
              targets: {exclude: //b}
              bench: {skip: true}
        stages:
          unit: {pytest: tests, exclude: tests/a.py, timeout: 60}
          bench: {run: ./bench}
          targets: {bazel: -- //... -//slow/..., needs: [unit, bench]}
    """)
    unit, targets = found["asan"].stages
    assert (unit.args, unit.exclude, unit.timeout) == (("tests", "-x"), ("tests/a.py", "tests/b.py"), 3600)
    assert targets.args == ("--config=asan", "--", "//...", "-//slow/...")
    assert (targets.exclude, targets.needs) == (("//b",), ("unit",))
    assert (found["asan"].allow_failure, found["asan"].narrowed) == (True, False)
    assert [stage.args for stage in found["plain"].stages] == [("tests",), (), ("--", "//...", "-//slow/...")]
    assert not found["plain"].allow_failure


def test_stage_defaults_reach_the_stages_that_they_fit():
    found = stages("""
        timeout: 30
        lazy: true
        arch: gfx942
        workers-per-card: 1/2
        stages: {a: {pytest: }, b: {pytest: , timeout: 5, lazy: no}, c: {run: make check}}
    """)
    assert [(stage.timeout, stage.lazy) for stage in found.values()] == [
        (30, True),
        (5, False),
        (None, False),
    ]
    assert {(stage.arch, stage.workers_per_card) for stage in found.values()} == {("gfx942", 0.5)}


def test_a_modes_variables_merge_with_the_top_levels_and_can_extend_them():
    env = plans("""
        env: {FLAGS: -a $HOME, KEPT: k, PLACE: old, PRICE: p}
        modes: {m: {env: {FLAGS: "${FLAGS}b", NEW: n, PLACE: $NEW/x, PRICE: $$PRICE}}}
    """)["m"].env
    assert expand(env, {"HOME": "/h"}) == {
        "FLAGS": "-a /hb",
        "KEPT": "k",
        "NEW": "n",
        "PLACE": "n/x",
        "PRICE": "$PRICE",
    }


def test_expressions_of_stage_mode_and_input_combine_with_and():
    found = stages(
        """
        modes: {m: {pytest-args: -qmfast}}
        stages: {unit: {pytest: -m ignored -m "a or b" -k fft tests}, native: {run: ctest}}
        """,
        pytest_args='-m "not slow" -k=real',
    )
    assert found["unit"].args == (
        "tests",
        "-q",
        "-m",
        "(a or b) and (not slow) and (fast)",
        "-k",
        "(fft) and (real)",
    )
    assert found["native"].args == ()
    assert [stage.args for stage in stages("", pytest_args="-m slow").values()] == [("-m", "slow")] * 2


@given(
    st.lists(st.sampled_from(["a", "not a", "a or b", "b and not c", "c or a", ""]), min_size=1, max_size=4),
    st.fixed_dictionaries(dict.fromkeys("abc", st.booleans())),
)
def test_a_combined_expression_selects_only_what_every_part_selects(expressions, marks):
    flag, combined = join_pytest_arguments([("-m", expression) for expression in expressions])
    assert flag == "-m"
    assert eval(combined or "True", {}, marks) == all(eval(part or "True", {}, marks) for part in expressions)


def test_stages_with_their_own_runner_get_their_own_job():
    config = """
        modes: {a: , gfx950: {runner: new, stages: {multi: {runner: new-4}}}}
        stages:
          single: {pytest: }
          multi: {pytest: , runner: [four, gpus]}
          lint: {run: ruff check}
    """
    jobs = matrix(config, runner="one").jobs
    assert [(job.plan.job_id().title, job.runner) for job in jobs] == [
        ("a (single, lint)", ("one",)),
        ("a (multi)", ("four", "gpus")),
        ("gfx950 (single, lint)", ("new",)),
        ("gfx950 (multi)", ("new-4",)),
    ]
    assert {(job.plan.mode_stages, job.plan.narrowed) for job in jobs} == {
        (("single", "multi", "lint"), False)
    }


def test_a_job_of_cpu_stages_asks_docker_for_no_device():
    jobs = matrix("modes: a\nvolumes: /c:/c\nstages: {a: {run: x, gpus: 0, runner: cpu}, b: {run: y}}").jobs
    assert ["--device" in job.container_options for job in jobs] == [False, True]
    assert jobs[0].volumes == ("/c:/c",)


def test_shards_split_only_pytest_stages():
    config = "modes: m\nstages: {a: {pytest: , shards: 2}, b: {run: x}, c: {pytest: }}"
    assert titles(config) == ["m (a, shard 1/2)", "m (a, shard 2/2)", "m (b, c)"]
    assert titles(config, shards=3) == [*(f"m (a, c, shard {i}/3)" for i in (1, 2, 3)), "m (b)"]
    assert titles(config, shards=1) == titles(config, tests="t.py") == ["m (a, b, c)"]
    assert len({job.plan.job_id().artifact for job in matrix("", shards=4).jobs}) == 20


def test_a_stage_waits_in_a_later_job_for_what_runs_elsewhere_or_in_shards():
    assert titles("""
        modes: m
        stages:
          smoke: {run: x}
          beside: {run: x, needs: smoke}
          unit: {pytest: , shards: 2}
          elsewhere: {run: x, runner: big, needs: smoke}
          unrelated: {run: x, runner: big}
          after: {run: x, runner: big, needs: [elsewhere, unit]}
    """) == [
        "m (smoke, beside)",
        "m (unit, shard 1/2)",
        "m (unit, shard 2/2)",
        "m (elsewhere, after)",
        "m (unrelated)",
    ]
    chain = "stages:\n a: {run: x}\n b: {run: x, runner: r, needs: a}\n c: {run: x, needs: b}"
    assert refusal(chain).startswith(
        f"{CONFIG}:4: stages.c.needs: this would wait for a job that itself waits"
    )


NARROWABLE = "modes: {a: , b: {stages: {y: {skip: true}}}}\nstages: {x: {pytest: }, y: {pytest: , needs: x}}"


@pytest.mark.parametrize(
    ("inputs", "expected", "narrowed"),
    [
        ({}, ["a (x, y)", "b (x)"], False),
        ({"modes": "b, a", "stages": "y x"}, ["b (x)", "a (x, y)"], False),
        ({"modes": "a"}, ["a (x, y)"], True),
        ({"stages": "x"}, ["a (x)", "b (x)"], True),
        ({"stages": "y"}, ["a (y)"], True),
        ({"tests": "t.py::test[a, b]"}, ["a (x, y)", "b (x)"], True),
    ],
)
def test_leaving_anything_out_marks_every_job_as_narrowed(inputs, expected, narrowed):
    assert titles(NARROWABLE, **inputs) == expected
    found = matrix(NARROWABLE, **inputs)
    assert {found.narrowed, *(job.plan.narrowed for job in found.jobs)} == {narrowed}


def test_narrowing_drops_needs_and_allows_stages_without_the_test():
    assert stages(NARROWABLE, stages="y")["y"].needs == ()
    plan = plans(NARROWABLE, tests="t.py::test[a, b]\nu.py\n")["a"]
    assert plan.only == ("t.py::test[a, b]", "u.py")
    assert all(stage.allow_empty for stage in plan.stages)


@pytest.mark.parametrize("spelling", ["py3.10,asan", "py3.10 asan", '["py3.10", "asan"]', "[py3.10, 'asan']"])
def test_without_configured_modes_the_input_defines_them(spelling):
    found = matrix(modes=spelling)
    assert [job.plan.python for job in found.jobs] == ["3.10", "3.11"]
    assert (found.narrowed, found.fewer_modes) == (False, True)


def test_modes_share_a_build_only_when_its_wheels_would_be_the_same():
    config = """
        image: base
        build: {run: make wheel, wheels: dist/*.whl, runner: cpu, python: %s}
        modes:
          py3.11:
          py3.12:
          py3.12-gfx950: {runner: other, install: pip install x}
          py3.12-rocm7: {image: seven}
          asan:
          py3.13: {build: {runner: []}}
    """
    each = matrix(config % "")
    assert [job.build for job in each.jobs] == ["py3.11", "py3.12", "py3.12", "py3.12-rocm7", "asan", None]
    once = matrix(config % "3.14")
    assert [job.build for job in once.jobs] == ["py3.11", "py3.11", "py3.11", "py3.12-rocm7", "asan", None]
    build = once.builds[0]
    assert (build.key, build.runner, build.image, build.container_options) == ("py3.11", ("cpu",), "base", "")
    assert (build.plan.python, build.plan.stages, build.plan.require_gpus) == ("3.14", (), False)
    overridden = matrix(config % "", build="make other").builds[0].plan
    assert (overridden.build, overridden.wheels) == ("make other", ("dist/*.whl",))


def test_secrets_map_slots_to_variables_and_files():
    found = plans("""
        secrets: {secret-1: HF_TOKEN, secret-2: {file: rbe.key, env: KEY}}
        modes: {a: , b: {secrets: {secret-1: {file: rbe.crt}}}}
    """)
    key = Secret("ROCM_CI_SECRET_2", "KEY", "rbe.key")
    assert found["a"].secrets == (Secret("ROCM_CI_SECRET_1", "HF_TOKEN"), key)
    assert found["b"].secrets == (Secret("ROCM_CI_SECRET_1", None, "rbe.crt"), key)


def test_files_are_found_from_the_root_or_the_working_directory():
    folder = Path("sous dossier é")
    (folder / ".github").mkdir(parents=True)
    Path(".github/known-issues.yaml").write_text(RULES)
    found = matrix(f"working-directory: {folder}")
    assert (found.working_directory, found.jobs[0].plan.known_issues) == (
        str(folder),
        "../.github/known-issues.yaml",
    )
    assert matrix('known-issues: ""').jobs[0].plan.known_issues is None
    (folder / ".github/rocm-ci.yaml").write_text("modes: inner")
    assert list(plans(working_directory=str(folder))) == ["inner"]
    assert list(plans(config=f"{folder}/.github/rocm-ci.yml")) == ["inner"]
