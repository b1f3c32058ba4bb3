"""The parts of a Bazel stage that need no Bazel."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.frameworks.bazel.command_line import brings_run_under, narrow, split_arguments
from rocm_ci.frameworks.bazel.events import Events, Target
from rocm_ci.journal.names import plain_label
from rocm_ci.plan import BazelOptions, Stage


@pytest.mark.parametrize(
    ("arguments", "options", "patterns"),
    [
        ("-c opt --config asan //a/... -//a:slow", "-c opt --config asan", "//a/... -//a:slow"),
        ("--run_under //tools:lock -k tests/... @x//:y", "--run_under //tools:lock -k", "tests/... @x//:y"),
        ("--target_pattern_file ci/a:b //c", "--target_pattern_file ci/a:b", "//c"),
        ("-- unit -a:slow --config=asan", "--config=asan", "unit -a:slow"),
        ("--test_env A=b:c --nocache_test_results a:b", "--test_env A=b:c --nocache_test_results", "a:b"),
    ],
)
def test_options_are_told_from_targets(arguments, options, patterns):
    assert split_arguments(arguments.split()) == (options.split(), patterns.split())


@pytest.mark.parametrize(
    ("patterns", "listed", "only", "left"),
    [
        ("//a/... -//a:slow", "//a/b:t //a:u", "//a/b:t::Suite::case //ab:t tests/test_a.py", "//a/b:t"),
        ("//a:all -//a:slow", "//a:t", "//a:t //a:typo //a/sub:t", "//a:typo -//a:slow //a:t"),
        ("//a:t //b:t", "//a:t //b:t", "//a/...", "//a:t"),
        ("//a/... -//a:slow", "//a:t", "//b:t", ""),
        ("//:suite", "@@jax+//:t //:u", "@jax//:t", "@@jax+//:t"),
    ],
)
def test_narrowing_never_adds_a_target_to_a_stage(tmp_path, patterns, listed, only, left):
    listing = Events(tmp_path / "events.json")
    listing.patterns, listing.targets = patterns.split(), {label: Target(label) for label in listed.split()}
    assert narrow(listing, only.split()) == left.split()


def test_every_spelling_of_a_repository_is_one():
    names = ["@jax", "@@jax", "@@jax+", "@@jax~", "@@jax~1.0", "@@+local_repository+jax", "@@m++ext+jax"]
    assert {plain_label(f"{name}//a:b+c") for name in names} == {"@jax//a:b+c"}
    assert {plain_label(f"{name}//a:b") for name in ("", "@", "@@")} == {"//a:b"}


@pytest.mark.parametrize(
    ("arguments", "files", "brought"),
    [
        ("--run_under=lock", {}, True),
        ("", {".bazelrc": "try-import %workspace%/more.rc", "more.rc": "test \\\n --run_under=lock"}, True),
        ("--config=asan", {".bazelrc": "build:asan --config gpu\ntest:gpu --run_under=lock"}, True),
        ("", {"wrap": '#!/bin/sh\nbazel "$1" --run_under=lock'}, True),
        ("--config=a", {".bazelrc": "test:asan --run_under=lock\ntest:a --config=a # --run_under"}, False),
        ("", {".bazelrc": "import %workspace%/.bazelrc\nrun --run_under=gdb"}, False),
    ],
)
def test_a_users_run_under_is_found_wherever_it_applies(project, monkeypatch, arguments, files, brought):
    monkeypatch.chdir(project.write(files).path)
    stage = Stage("targets", "bazel", tuple(arguments.split()), bazel=BazelOptions(("./wrap",)))
    assert brings_run_under(stage, {"HOME": str(project.path / "home")}, project.path) == brought


KEYS = st.sampled_from(
    [
        *("testResult", "testSummary", "targetCompleted", "targetConfigured", "actionCompleted", "pattern"),
        *("label", "aborted", "reason", "completed", "children", "shard", "testActionOutput", "uri"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, 1, "//:a", "ANALYSIS_FAILURE"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
EVENTS = st.builds(
    lambda kind, subject, rest: {"id": {kind: subject}, **rest},
    KEYS,
    st.just({"label": "//:a"}) | VALUES,
    st.dictionaries(KEYS, VALUES, max_size=3),
)


@given(st.lists(EVENTS, max_size=4), st.integers(0, 400))
def test_any_events_read_the_same_in_one_piece_or_two(tmp_path, events, cut):
    data = "".join(json.dumps(event) + "\n" for event in events).encode()
    path = tmp_path / "events.json"
    pieces, whole = Events(path), Events(path)
    for written in (data[:cut], data):
        path.write_bytes(written)
        pieces.read()
    whole.read()
    assert (pieces.targets, pieces.damaged) == (whole.targets, whole.damaged)
