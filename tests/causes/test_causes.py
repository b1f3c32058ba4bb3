import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rocm_ci.events.masks import masked
from support.journals import MEMORY_FAULT, Concluded, Ran, rules_of, write_job


def traceback(test, helper, message):
    return (
        f'Traceback (most recent call last):\n  File "/src/test_a.py", line 4, in {test}\n    {helper}()\n'
        f'  File "/src/ops.py", line 9, in {helper}\n    raise error\n{message}\n'
    )


def dump(test, function):
    return (
        "Fatal Python error: Segmentation fault\n\nThread 0x01 (most recent call first):\n"
        '  File "/lib/threading.py", line 1 in wait\n\nCurrent thread 0x02 (most recent call first):\n'
        f'  File "/src/ops.py", line 3 in {function}\n  File "/src/test_a.py", line 8 in {test}\n'
    )


def groups(done):
    return sorted(sorted({test.id for test in cause.tests}) for cause in done.report.causes)


def test_addresses_numbers_and_paths_do_not_part_a_cause_but_words_and_frames_do(tmp_path):
    tests = [
        Ran(
            "a",
            "failed",
            traceback("test_a", "lower", "ValueError: bad shape (3, 4) at 0x7f12 in /tmp/x1/a.bin"),
        ),
        Ran("b", "failed", traceback("test_b", "lower", "ValueError: bad shape (-1,) at 0xab in /var/b.bin")),
        Ran("c", "failed", traceback("test_c", "lower", "ValueError: bad dtype")),
        Ran("d", "failed", traceback("test_d", "parse", "ValueError: bad dtype")),
        Ran("e", "failed", traceback("test_e", "parse", "TypeError: bad dtype")),
    ]
    done = Concluded(write_job(tmp_path, tests))
    assert groups(done) == [["a", "b"], ["c"], ["d"], ["e"]]
    assert done.causes["a"] == "ValueError: bad shape (3, 4) at 0x7f12 in /tmp/x1/a.bin"
    assert done.causes["d"] == "ValueError: bad dtype in parse (ops.py)"


def test_segfaults_are_told_apart_by_where_they_happen(tmp_path):
    places = {"a": "fft", "b": "fft", "c": "conv"}
    done = Concluded(
        write_job(tmp_path, [Ran(name, "crashed", dump(f"test_{name}", places[name])) for name in places])
    )
    assert groups(done) == [["a", "b"], ["c"]]
    assert [(cause.name, cause.kind) for cause in done.report.causes] == [
        ("segfault in fft (ops.py)", "segfault"),
        ("segfault in conv (ops.py)", "segfault"),
    ]


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        (Ran("t", "timeout", "Stacks:\nFatal Python error: Aborted"), "timeout"),
        (Ran("t", "timeout", "Watchdog caught collective operation timeout"), "collective"),
        (Ran("t", "crashed", "ImportError: optional", attempt={"signal": "SIGSEGV"}), "segfault"),
        (Ran("t", "crashed", MEMORY_FAULT, attempt={"signal": "SIGABRT"}), "gpu-memory-fault"),
        (Ran("t", "crashed", attempt={"signal": "SIGKILL"}), "other"),
        (Ran("t", "error"), "other"),
        (Ran("t", ""), "other"),
    ],
)
def test_every_red_test_has_a_cause_of_the_right_kind(tmp_path, test, kind):
    done = Concluded(write_job(tmp_path, [test]))
    assert [(cause["kind"], cause["name"]) for cause in done.results["causes"]] == [(kind, done.causes["t"])]


def test_a_mode_is_named_only_if_the_same_tests_passed_in_another(tmp_path):
    for mode, arch in (("py3.12", "gfx942"), ("py3.13", "gfx942"), ("asan", "gfx90a")):
        tests = [Ran(f"sick{n}", "crashed", MEMORY_FAULT, attempt={"devices": ("2",)}) for n in range(2)]
        tests += [Ran("fine", attempt={"devices": ("1",)})]
        tests += [Ran("leak", "crashed" if mode == "asan" else "passed", "ERROR: LeakSanitizer: leaks")]
        tests += [Ran("lone", "failed", "KeyError: 1")] * (mode == "asan")
        write_job(tmp_path, tests, mode, arch=arch)
    done = Concluded(tmp_path)
    assert {cause.name: cause.where for cause in done.report.causes} == {
        "GPU memory fault": "in all 3 modes",
        "KeyError: 1": "",
        "memory leak": "only asan, only gfx90a",
    }
    assert all("only asan" in text for text in done.for_people)


def test_a_cause_says_what_its_passing_siblings_lack(tmp_path):
    tests = [
        Ran(f"a.py::t[{dtype}-{size}]", "failed" if dtype == "bf16" else "passed", "KeyError: 1")
        for dtype in ("bf16", "f32")
        for size in ("small", "large")
    ]
    assert [cause.where for cause in Concluded(write_job(tmp_path, tests)).report.causes] == ["only bf16"]


def test_hangs_and_numerical_errors_are_named_by_their_place(tmp_path):
    def off(call, detail):
        return f"    def test():\n        y = {call}(x)\n>       assert_allclose(y, want)\nE       {detail}\n"

    stack = (
        'Thread 0x01 (most recent call first):\n  File "/lib/python3.12/threading.py", line 1 in wait\n'
        '  File "/src/test_util.py", line 2 in poll\n  File "/src/ops.py", line 3 in all_reduce\n'
    )
    tests = {
        "hang in all_reduce (ops.py)": Ran("a", "timeout", stack),
        "NaN in exp": Ran("b", "failed", off("np.exp", "nan location mismatch")),
        "rounding error in exp": Ran("c", "failed", off("exp", "Max relative difference: 1.e-03")),
        "wrong result in fft": Ran("d", "failed", off("np.fft.fft", "Max relative difference: 9.")),
        "OSError: No such file for gfx942: '/opt/a.co'": Ran(
            "e", "failed", "12:00:01 7: OSError: No such file for gfx942: '/opt/a.co'"
        ),
    }
    done = Concluded(write_job(tmp_path, list(tests.values())))
    assert done.causes == {test.id: name for name, test in tests.items()}


def test_a_key_follows_the_faults_and_neither_rules_nor_other_tests(tmp_path):
    def key(name, outcomes, log, others=(), **facts):
        done = Concluded(write_job(tmp_path / name, [Ran("t", outcomes, log), *others], **facts))
        return next(key for test, key in done.report.keys.items() if test.id == "t")

    rules = rules_of(tmp_path, "- {name: known, log: KeyError}")
    first = key("first", "failed", "KeyError: 1")
    assert first == key(
        "same", "failed failed", "KeyError: 2", [Ran("u", "failed", "KeyError: 3")], rules=rules
    )
    assert len({first, key("more", "failed error", "KeyError: 1"), key("dies", "crashed", "SIGSEGV")}) == 3


def test_decisive_lines_leave_out_noise(tmp_path):
    runner = '  File "/venv/_pytest/python.py", line 1 in pytest_pyfunc_call\n'
    log = "step\n" * 500 + MEMORY_FAULT + "\n--- Last output ---\n" + runner * 30 + "the end"
    [cause] = Concluded(write_job(tmp_path, [Ran("t", "crashed", log)])).report.causes
    assert cause.lines == ["step", MEMORY_FAULT, "the end"]


LINES = st.sampled_from(
    [
        "E   KeyError: 'a'",
        "E",
        "ValueError: 3 of /a/b",
        MEMORY_FAULT,
        "--- Output ---",
        "",
        'x.c:1: error: "no"',
    ]
) | st.text(max_size=30)


@settings(max_examples=60)
@example([("a", "failed", ["\x80"]), ("b", "failed", ["\x80", "b"])])
@given(
    st.lists(
        st.tuples(
            st.text(min_size=1, max_size=12),
            st.sampled_from(["failed", "crashed", "timeout"]),
            st.lists(LINES, max_size=4),
        ),
        min_size=1,
        max_size=4,
        unique_by=lambda test: test[0],
    )
)
def test_the_offered_rule_matches_the_tests_of_its_cause(tmp_path_factory, drawn):
    home = tmp_path_factory.mktemp("rules")
    tests = [Ran(f"t.py::t{name}x", outcome, "\n".join(lines)) for name, outcome, lines in drawn]
    causes = Concluded(write_job(home / "before", tests)).report.causes
    assert len({cause.name for cause in causes}) == len(causes)
    after = Concluded(write_job(home / "after", tests, rules=rules_of(home, causes[0].rule)))
    known = {test.id for cause in after.report.causes if cause.known for test in cause.tests}
    assert known >= {test.id for test in causes[0].tests}


@given(st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.integers(0))
def test_no_number_changes_a_fingerprint(whole, real, address):
    assert masked(f"got {whole} and {real} at {address:#x}") == "got N and N at ADDR"


def test_a_fraction_is_no_path():
    assert masked("1/2 clients joined in /run/2") == "N/N clients joined in PATH"


def test_the_offered_rule_takes_no_other_cause(tmp_path):
    wordings = ("HIP out of memory. Tried 2 GiB", "call failed: HIPBLAS_STATUS_ALLOC_FAILED")
    tests = [Ran(f"{n}.py::oom", "failed", f"RuntimeError: {wordings[n % 2]}") for n in range(8)]
    tests += [Ran(f"{n}.py::less", "failed", f"E   AssertionError: assert {n} < 0") for n in range(3)]
    tests += [Ran(f"{n}.py::dies", "crashed", attempt={"signal": "SIGKILL"}) for n in range(8)]
    tests += [
        Ran("x.py::equal", "failed", "E   AssertionError: assert a == b"),
        Ran("y", "crashed", "SIGBUS"),
    ]
    for number, cause in enumerate(Concluded(write_job(tmp_path / "before", tests)).report.causes):
        after = Concluded(write_job(tmp_path / str(number), tests, rules=rules_of(tmp_path, cause.rule)))
        [known] = [found for found in after.report.causes if found.known]
        assert [test.id for test in known.tests] == [test.id for test in cause.tests]


def test_googletest_failures_are_told_apart_by_message_and_place(tmp_path):
    equal = "Expected equality of these values:\n  status\n    Which is: 709"
    logs = {
        "a": f"/src/a_test.cpp:88: Failure\n{equal}",
        "b": f"/src/a_test.cpp:88\n{equal}",
        "c": f"/src/b_test.cpp:7: Failure\n{equal}",
        "d": "/src/b_test.cpp:12: Failure\nValue of: file.exists()\n  Actual: false\nExpected: true",
    }
    done = Concluded(write_job(tmp_path, [Ran(name, "failed", log) for name, log in logs.items()]))
    assert groups(done) == [["a", "b"], ["c"], ["d"]]
    assert done.causes["d"] == "expected file.exists()"


def test_of_equal_causes_a_crash_comes_first(tmp_path):
    done = Concluded(write_job(tmp_path, [Ran("a", "failed", "AError"), Ran("b", "crashed", "SIGSEGV")]))
    assert [cause.kind for cause in done.report.causes] == ["segfault", "other"]


def test_the_rule_for_a_googletest_comparison_names_what_was_compared(tmp_path):
    log = "a.cc:4: Failure\nExpected equality of these values:\n  add(2, 2)\n    Which is: 4\n  5\n"
    [cause] = Concluded(write_job(tmp_path / "out", [Ran("Calc.Add", "failed", log)])).report.causes
    assert 'log: "add(2, 2)"' in cause.rule
