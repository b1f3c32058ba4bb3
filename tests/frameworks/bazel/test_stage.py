"""Against real Bazel. Each start of it costs seconds, so one run covers many cases."""

import json
import signal
import socket

import pytest

from support.builds import FOUR_GPUS, bazel_environment, bazel_workspace, configure, is_alive, write_program
from support.processes import wait_until

UNBUILDABLE = """
def _broken(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".o")
    ctx.actions.run_shell(outputs = [out], command = "echo 'fft.cc:3:9: error: no hipfft' >&2; exit 1")
    return [DefaultInfo(files = depset([out]))]

broken = rule(_broken)
"""
SKIP_RULE = {".github/known-issues.yml": "- {name: sick, test: '//:sick', skip: true}"}


@pytest.fixture
def env(tool, tmp_path):
    return bazel_environment(tool, tmp_path / "bazel")


def xml(*cases):
    """A name that begins with `bad` fails."""
    body = "".join(
        f'<testcase classname="S" name="{name}">{"<failure/>" * name.startswith("bad")}</testcase>'
        for name in cases
    )
    return f"echo '<testsuite>{body}</testsuite>' > $XML_OUTPUT_FILE"


def test_every_way_that_a_target_can_end(project, env):
    here = project.path
    local = {"tags": ["local"]}  # Outside the sandbox, where they can share files.
    # Two tests on one GPU at once would find each other's folder.
    hold = f'cd "{here}"; mkdir "gpu$ROCR_VISIBLE_DEVICES" && sleep 0.5 && rmdir "gpu$ROCR_VISIBLE_DEVICES"'
    tests = {
        "passes": 'test "$SETTING $EXPORTED $HIP_VISIBLE_DEVICES" = "a b yes 0" && test -d "$DUMPS"',
        "fails": {
            "script": 'echo kept > $DUMPS/1.txt; echo "error: off by one"; false',
            **local,
        },
        "dies": "kill -SEGV $$",
        "hangs": {"script": "sleep 600", "timeout": "short"},
        "flaky": {
            "script": f'test -e "{here}/tried" || {{ touch "{here}/tried"; kill -ABRT $$; }}; {xml("a")}',
            **local,
        },
        "cases": f"{xml('good', 'bad')}; exit 1",
        "hides": xml("bad"),
        "dies_late": f"{xml('good')}; kill -BUS $$",
        "fails_late": f"{xml('good')}; exit 1",
        "torn": "echo '<testsuite' > $XML_OUTPUT_FILE",
        "sharded": {"script": "touch $TEST_SHARD_STATUS_FILE; test $TEST_SHARD_INDEX != 1", "shard_count": 2},
        "unbuilt": {"script": "true", "data": [":library"]},
        "filtered": {"script": "false", "tags": ["multiaccelerator"]},
        **dict.fromkeys(["excluded", "in_file", "in_command"], "false"),
        **{f"holds{number}": {"script": hold, **local} for number in range(4)},
    }
    bazel_workspace(project, tests, 'load(":broken.bzl", "broken")\nbroken(name = "library")')
    project.write({"broken.bzl": UNBUILDABLE, "ignored": "# Too slow.\n-//:in_file  # Since June.\n"})
    stage = {
        "bazel": "--test_tag_filters=-multiaccelerator --test_timeout=2,60,60,60 --local_test_jobs=4 //...",
        "exclude": "//:excluded",
        "ignore-file": "ignored",
        "ignore-command": "echo //:in_command; echo 'not a target' >&2",
        "reruns": 1,
        "workers": 2,
        "env": {"SETTING": "a b", "DUMPS": "$ROCM_CI_TEST_DIR"},
    }
    configure(project, {"targets": stage}, {"python": "3.99"}, setup="export EXPORTED=yes")
    env["ROCR_VISIBLE_DEVICES"] = "1,3"
    run = project.cli("run", env=env)
    expected = {
        "//:passes": "passed",
        "//:fails": "failed",
        "//:dies": "crashed",
        "//:hangs": "timeout",
        "//:flaky": "flaky",
        "//:flaky::S::a": "passed",
        "//:cases::S::good": "passed",
        "//:cases::S::bad": "failed",
        "//:hides::S::bad": "failed",
        "//:dies_late::S::good": "passed",
        "//:dies_late": "crashed",
        "//:fails_late::S::good": "passed",
        "//:fails_late": "failed",
        "//:torn": "error",
        "//:sharded::shard 1": "passed",
        "//:sharded::shard 2": "failed",
        "//:unbuilt": "error",
        "//:library": "error",
        **{f"//:holds{number}": "passed" for number in range(4)},
    }
    assert (run.code, run.outcomes, run.red_problems) == (1, expected, []), run
    assert [run.test(name)["attempts"][0]["signal"] for name in (":dies", ":dies_late")] == [
        "SIGSEGV",
        "SIGBUS",
    ]
    assert "off by one" in run.log(":fails") and "no hipfft" in run.log(":unbuilt")
    assert [path.read_text() for path in run.folder.glob("logs/*/*fails*/1.txt")] == ["kept\n"] * 2
    devices = {tuple(attempt["devices"]) for test in run.results["tests"] for attempt in test["attempts"]}
    assert devices == {("1",), ("3",), ()}
    assert not list(here.glob(".rocm-ci*"))


@pytest.mark.full
def test_a_rerun_runs_only_the_red_targets_and_clears_their_own_entries(project, env):
    sharded = {"script": f"touch $TEST_SHARD_STATUS_FILE; {xml('a')}", "shard_count": 2}
    tests = {"passes": "true", "dies": "kill -SEGV $$", "unbuilt": {**sharded, "data": [":gone"]}}
    configure(bazel_workspace(project, tests), {"targets": {"bazel": "//..."}})
    run = project.cli("run", "--out", "first", env=env)
    assert (run.code, run.outcomes) == (
        1,
        {"//:passes": "passed", "//:dies": "crashed", "//:unbuilt": "error"},
    )
    bazel_workspace(project, {"passes": "false", "dies": xml("a"), "unbuilt": sharded})
    run = project.cli("rerun", "first", "--out", "second", env=env)
    assert (run.code, run.totals) == (0, {"passed": 4, "flaky": 2}), run
    assert run.outcomes["//:dies"] == run.outcomes["//:unbuilt"] == "flaky"


@pytest.mark.full
def test_a_second_run_is_served_from_the_cache(project, env):
    configure(bazel_workspace(project, {"passes": "true"}), {"targets": {"bazel": "//..."}})
    assert project.cli("run", env=env).code == 0
    run = project.cli("run", env=env)
    assert (run.code, run.outcomes) == (0, {"//:passes": "passed"})
    assert "(cached) PASSED" in run.stdout and "cached" in (run.folder / "journal.jsonl").read_text()


@pytest.mark.full
def test_a_users_run_under_gets_the_whole_grant_and_nothing_is_preloaded(project, env):
    script = 'test "$THEIRS $ROCR_VISIBLE_DEVICES $LD_PRELOAD" = "yes 0,1,2,3 "'
    bazel_workspace(project, {"passes": script})
    project.write({"ci.rc": "test --config=gpu\ntest:gpu --run_under='env THEIRS=yes'\n"})
    stage = {"bazel": "//...", "startup": "--bazelrc=ci.rc", "workers": 4}
    run = configure(project, {"targets": stage}, {"sanitizer": "address"}).cli("run", env=env)
    assert (run.code, run.outcomes) == (1, {"//:passes": "passed"}), run
    [problem] = run.red_problems
    assert "no Bazel option" in problem


@pytest.mark.full
def test_narrowing_and_known_issues_choose_targets(project, env):
    bazel_workspace(project, {"wanted": "true", "sick": "false", "other": "false"})
    configure(project, {"targets": {"bazel": "//..."}})
    project.write(SKIP_RULE)
    run = project.cli("run", "--test", "//:wanted::S::a", "--test", "//:sick", env=env)
    assert (run.code, run.outcomes) == (0, {"//:wanted": "passed", "//:sick": "skipped"}), run


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "files", "words"),
    [
        ("//... //:nowhere", {}, "no such target"),
        ("//...", {"sub/BUILD": "oops("}, "could not load"),
        ("--target_pattern_file=list", {"list": "//:passes\n//:nowhere", **SKIP_RULE}, "no such target"),
        ("--no_such_flag //...", {}, "no_such_flag"),
        ("--test_tag_filters=none //...", {}, "Nothing ran"),
    ],
)
def test_a_run_that_loses_targets_is_unsound(project, env, arguments, files, words):
    configure(bazel_workspace(project, {"passes": "true"}), {"targets": {"bazel": arguments}}).write(files)
    run = project.cli("run", env=env)
    assert run.code == 3 and words in run.red_problems[0], run


@pytest.mark.full
def test_a_cancelled_run_keeps_what_finished_and_leaves_no_process(project, env):
    long = {"script": f'echo $$ > "{project.path}/pid"; exec sleep 600', "tags": ["local", "exclusive"]}
    configure(bazel_workspace(project, {"quick": "true", "long": long}), {"targets": {"bazel": "//..."}})
    process = project.start("run", env=env)
    wait_until(lambda: (project.path / "pid").exists() and (project.path / "pid").read_text())
    wait_until(lambda: "//:quick" in (project.path / "rocm-ci-results/journal.jsonl").read_text())
    process.send_signal(signal.SIGTERM)
    run = project.finish(process)
    assert (run.code, run.outcomes) == (3, {"//:quick": "passed", "//:long": "not-run"}), run
    assert not is_alive((project.path / "pid").read_text().strip())
    assert not list(project.path.glob(".rocm-ci*"))


def external_suite(project, tests):
    """`//:suite` has the tests of the repository `@jax`, and `targets.txt` names it."""
    bazel_workspace(project, tests)
    project.write({f"jax/{name}": (project.path / name).read_text() for name in ("BUILD.bazel", "defs.bzl")})
    members = [f"@jax//:{name}" for name in tests]
    bazel_workspace(project, {"outside": "false"}, f"test_suite(name = 'suite', tests = {members})")
    repository = "local_repository(name = 'jax', path = 'jax')"
    return project.write({"jax/WORKSPACE": "", "WORKSPACE": repository, "targets.txt": "//:suite\n"})


@pytest.mark.full
@pytest.mark.parametrize(
    ("wrapper", "arguments"),
    [
        ('bazel test $@ --spawn_strategy=local --target_pattern_file="targets.txt"', "-k"),
        (None, "--target_pattern_file targets.txt"),
    ],
)
def test_external_members_of_a_suite_in_a_file_can_be_chosen(project, env, tmp_path, wrapper, arguments):
    tests = {"passes": 'test "$FROM_RC" = yes', **dict.fromkeys(["fails", "known", "sick", "out"], "false")}
    stage = {"bazel": arguments, "exclude": "@jax//:out", "startup": "--bazelrc=ci.rc"}
    if wrapper:
        write_program(project.path / "wrapper", f"#!/bin/sh\n{wrapper}\n")
        stage |= {"wrapper": "./wrapper", "wrapper-adds-verb": True}
    rules = [
        {"name": "sick", "test": "@jax//:sick", "skip": True},
        {"name": "known", "test": "@jax//:known", "tolerate": True},
    ]
    configure(external_suite(project, tests), {"targets": stage})
    project.write({"ci.rc": "test --test_env=FROM_RC=yes", ".github/known-issues.yml": json.dumps(rules)})
    run = project.cli("run", "--out", "first", env=env)
    expected = {"passes": "passed", "fails": "failed", "known": "failed", "sick": "skipped"}
    assert (run.code, run.outcomes) == (1, {f"@jax//:{name}": end for name, end in expected.items()}), run

    assert (tmp_path / "bazel/output").is_dir()  # It was the first Bazel on PATH.

    # Earlier releases stored labels as the events spell them.
    journal = project.path / "first/journal.jsonl"
    journal.write_text(journal.read_text().replace('["@jax//:fails"', '["@@jax//:fails"'))
    external_suite(project, tests | {"fails": "true", "passes": "false"})
    run = project.cli("rerun", "first", "--out", "second", env=env)
    assert (run.code, run.outcomes["@@jax//:fails"], len(run.outcomes)) == (0, "flaky", 4), run

    (project.path / ".github/known-issues.yml").unlink()
    run = project.cli(
        "run", *(f"--test={name}" for name in ("@@jax+//:fails", "@jax//:out", "//:outside")), env=env
    )
    assert (run.code, run.outcomes) == (3, {"@jax//:fails": "passed"}), run
    assert [problem.split("`")[1] for problem in run.red_problems] == [
        "--test @jax//:out",
        "--test //:outside",
    ]


@pytest.mark.full
def test_minimal_downloads_and_a_failed_upload_leave_passes_green(project, env, tmp_path):
    bazel_workspace(project, {"passes": xml("a")})
    options = f"//... --disk_cache={tmp_path / 'cache'} --remote_download_minimal"
    run = configure(project, {"targets": {"bazel": options, "remote": True}}).cli("run", env=env)
    assert run.code == 0 and "1 of its targets ran on this machine" in run.stdout, run
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        options += f" --bes_backend=grpc://127.0.0.1:{deaf.getsockname()[1]} --bes_timeout=2s"
        stage = {"bazel": options, "remote": True, "startup": f"--output_base={tmp_path / 'fresh'}"}
        run = configure(project, {"targets": stage}).cli("run", env=env)
    assert (run.code, run.outcomes) == (0, {"//:passes::S::a": "passed"}), run
    assert "(cached) PASSED" in run.stdout and "could not upload" in run.stdout
    assert "ran on this machine" not in run.stdout


def replay(project, events, status=0, mode=None, before=(), **stage):
    """A wrapper that records its arguments, and answers with events that local Bazel cannot give.

    `before` are the events of a first start, which stay until the journal has its target `//:seen`.
    """
    script = f"""#!/bin/sh
        printf '%s\\n' "$@" > arguments
        for word; do case $word in --build_event_json_file=*) file=${{word#*=}};; esac; done
        if [ -s before ]; then
            cp before "$file"
            until grep -q //:seen rocm-ci-results/journal.jsonl; do echo waiting; sleep 0.05; done
        fi
        cp events "$file"
        exit {status}
    """
    write_program(project.path / "wrapper", script)
    configure(project, {"targets": {"bazel": "//...", "wrapper": "./wrapper", **stage}}, mode)
    for name, stream in {"events": events, "before": before}.items():
        project.write({name: "".join(json.dumps(event) + "\n" for event in stream)})
    return project.cli("run", env=FOUR_GPUS)


def started(uuid):
    return {"id": {"started": {}}, "started": {"uuid": uuid}}


def finished(code):
    return {"id": {"buildFinished": {}}, "finished": {"exitCode": {"code": code} if code else {}}}


def unbuilt(name):
    return {"id": {"targetCompleted": {"label": f"//:{name}"}}, "completed": {}}


def ran(project, name, status, files=(), **more):
    project.write(
        {"test.xml": "<testsuite><!-- Generated test.log (if the file is not UTF-8 --></testsuite>"}
    )
    outputs = [{"name": file, "uri": (project.path / file).as_uri()} for file in ("test.xml", *files)]
    subject = {"label": f"//:{name}"}
    return [
        {
            "id": {"testResult": subject},
            "testResult": {"status": status, "testActionOutput": outputs, **more},
        },
        {"id": {"testSummary": subject}, "testSummary": {"overallStatus": status}},
    ]


LAST = {"id": {"buildToolLogs": {}}, "lastMessage": True}
REMOTE_PASS = {
    "id": {"testResult": {"label": "//:a"}},
    "testResult": {"status": "PASSED", "testActionOutput": [{"name": "test.xml", "uri": "bytestream://x"}]},
}


def test_under_a_users_run_under_a_test_holds_all_gpus(project):
    """Only tests that hold GPUs are checked for having used one."""
    run = replay(project, [REMOTE_PASS, LAST], args="--run_under=theirs")
    assert run.results["tests"][0]["attempts"][0]["devices"] == ["0", "1", "2", "3"]
    arguments = set((project.path / "arguments").read_text().split())
    assert {"--local_test_jobs=4", "--test_env=XLA_PYTHON_CLIENT_PREALLOCATE=false"} <= arguments
    assert "--run_under of its own" in run.stdout


def test_a_pass_without_its_xml_is_an_error_and_remote_tests_are_not_pinned(project):
    mode = {"python": "3.13", "bazel-args": "--config=new"}
    run = replay(
        project, [REMOTE_PASS, LAST], mode=mode, remote=True, startup="--bazelrc=ci.rc", timeout="1m"
    )
    assert (run.code, run.outcomes) == (1, {"//:a": "error"})
    arguments = (project.path / "arguments").read_text().split()
    assert arguments[:3] == ["--bazelrc=ci.rc", "test", "--keep_going"]
    assert arguments[-3:] == ["--config=new", "--", "//..."]
    assert {"--repo_env=HERMETIC_PYTHON_VERSION=3.13", "--test_timeout=60"} <= set(arguments)
    assert not [word for word in arguments if "run_under" in word or "local_test_jobs" in word]


@pytest.mark.parametrize(
    ("events", "status", "words"),
    [
        ([], 0, "events are missing"),
        (["text", LAST], 0, "events are missing"),
        ([LAST], 1, "No target failed"),
    ],
)
def test_an_exit_status_alone_is_never_believed(project, events, status, words):
    run = replay(project, events, status)
    assert run.code == 3 and words in run.red_problems[0], run


def test_a_new_start_after_an_eviction_mends_builds_and_hides_no_failure(project):
    before = [started("1"), unbuilt("evicted"), unbuilt("forgotten")]
    for name, status in {"unsteady": "FAILED", "worse": "PASSED", "seen": "PASSED"}.items():
        before += ran(project, name, status)
    events = [started("2"), *ran(project, "seen", "PASSED", cachedLocally=True)]
    for name, status in {"evicted": "PASSED", "unsteady": "PASSED", "worse": "FAILED"}.items():
        events += ran(project, name, status)
    run = replay(project, [*events, finished(3), LAST], 3, before=before)
    expected = {
        "evicted": "passed",
        "forgotten": "error",
        "unsteady": "flaky",
        "worse": "failed",
        "seen": "passed",
    }
    assert (run.outcomes, run.red_problems) == ({f"//:{name}": end for name, end in expected.items()}, [])
    assert len(run.test(":seen")["attempts"]) == 1


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ([finished(0), LAST], 0),
        ([finished(3), LAST], 1),
        ([finished(8), LAST], 3),
        ([finished(0)], 3),
        ([LAST], 3),
    ],
)
def test_after_a_failed_upload_the_local_events_decide(project, ending, code):
    run = replay(project, [*ran(project, "a", "PASSED"), *ending], 38)
    assert run.code == code, run


def test_passes_of_a_first_start_do_not_excuse_a_second_that_fails(project):
    configured = {"id": {"targetConfigured": {"label": "//:seen"}}, "configured": {"testSize": "SMALL"}}
    before = [started("1"), *ran(project, "seen", "PASSED")]
    run = replay(project, [started("2"), configured, finished(1), LAST], 1, before=before)
    assert run.code == 3 and "No target failed" in run.red_problems[0], run


def test_undeclared_outputs_that_are_listed_one_by_one_are_kept(project):
    files = {"test.outputs/deep/1.txt": "one", "test.outputs/2.txt": "two"}
    run = replay(project.write(files), [*ran(project, "a", "FAILED", files), LAST], 3)
    kept = [*run.folder.glob("logs/*/*/deep/1.txt"), *run.folder.glob("logs/*/*/2.txt")]
    assert [path.read_text() for path in kept] == ["one", "two"]


def test_a_wrapper_that_adds_the_verb_gets_none_and_a_lost_startup_is_named(project):
    stage = {"wrapper-adds-verb": True, "startup": "--batch"}
    run = replay(project, [*ran(project, "a", "PASSED"), LAST], **stage)
    arguments = (project.path / "arguments").read_text().split()
    assert run.code == 0 and not {"test", "--batch"} & set(arguments)
    assert "`startup` has no effect" in run.stdout


def test_a_missing_bazel_is_named(project):
    run = configure(project, {"targets": {"bazel": "//...", "wrapper": "ci/gone.sh"}}).cli("run")
    assert run.code == 3 and "cannot run ci/gone.sh" in run.red_problems[0]


@pytest.mark.full
def test_tests_that_bazel_gave_up_on_come_with_its_output(project, env):
    bazel_workspace(project, {f"fails{number}": "false" for number in range(6)})
    stage = {"bazel": "//... --nokeep_going --notest_keep_going --local_test_jobs=1", "workers": 1}
    run = configure(project, {"targets": stage}).cli("run", env=env)
    assert (run.code, set(run.totals)) == (1, {"failed", "not-run"}), run
    assert "never ran" in run.red_problems[0]
