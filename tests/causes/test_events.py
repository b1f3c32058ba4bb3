"""Each form of failure gets its kind and a name that says what happened, whatever wraps it."""

import csv
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ci.events.event import Log
from rocm_ci.events.reader import read_events
from rocm_ci.verdict.judge import judge
from support.journals import MEMORY_FAULT, Concluded, Ran, write_job

HEAD = "Traceback (most recent call last):\n"
CHILD = HEAD + '  File "e.py", line 9, in <module>\n    load()\n' + "KeyError: 'scale'\n"
WRAPPER = (
    'Traceback (most recent call last):\n  File "t.py", line 2, in <module>\n    start()\n'
    "RuntimeError: The engine did not start\n"
)
FORMS = {
    CHILD + WRAPPER + "Process completed with exit code 1.": ("other", "KeyError: 'scale'"),
    WRAPPER + CHILD: ("other", "KeyError: 'scale'"),
    WRAPPER + "Error: Process completed with exit code 1.": (
        "other",
        "RuntimeError: The engine did not start",
    ),
    "".join(f"(Core pid=7) ERROR 01-02 [core.py:4] {line}\n" for line in CHILD.splitlines()) + WRAPPER: (
        "other",
        "KeyError: 'scale'",
    ),
    f"{CHILD}\nDuring handling of the above exception, another exception occurred:\n\n"
    + WRAPPER.replace("The engine did not start", "HIP out of memory"): (
        "out-of-memory",
        "GPU out of memory",
    ),
    "a.cc:7: Failure\nFailed\nno kernel has this tile\n[  FAILED  ] A.b": (
        "other",
        "no kernel has this tile",
    ),
    "a.cc:7: Failure\nValue of: ok\n  Actual: false\nExpected: true\nno plan\n": (
        "other",
        "no plan (expected ok)",
    ),
    "a.cc:7: Failure\nExpected: (rest) <= (bound), actual: nan vs 1e-05\n": (
        "numerical",
        "NaN in a.cc:7: expected rest <= bound, got nan <= 1e-05",
    ),
    "a.cc:7: Failure\nExpected equality of these values:\n  hipMalloc(&p, n)\n    Which is: 2\n  hipSuccess\n"
    "    Which is: 0\n": ("out-of-memory", "GPU out of memory"),
    f"a.cc:5\n{'.' * 79}\n\na.cc:6: FAILED:\nexplicitly with message:\n  no queue\n\n": ("other", "no queue"),
    "a.cc:6: FAILED:\n  CHECK( got == want )\nwith expansion:\n  1.25f == 1.0f\n": (
        "numerical",
        "wrong result in a.cc:6: expected got == want, got 1.25f == 1.0f",
    ),
    "a.mlir:3:11: error: CHECK: expected string not found in input\n// CHECK: arith.muli\n          ^\n": (
        "other",
        "FileCheck did not find CHECK: arith.muli",
    ),
    "k.py:9:2: error: 'tt.dot' op has no layout\nRuntimeError: PassManager::run failed": (
        "compiler",
        "compiler error: 'tt.dot' op has no layout",
    ),
    "terminate called after throwing an instance of 'Odd'\n  what():  no plan\nAborted (core dumped)": (
        "abort",
        "uncaught exception: Odd: no plan",
    ),
    "fft error: the size must be even\nFatal Python error: Aborted": (
        "abort",
        "failed check: fft error: the size must be even",
    ),
    "gemm returned rocblas_status_invalid_size\n1 of 4 tests failed": (
        "other",
        "gemm returned rocblas_status_invalid_size",
    ),
    "*** SIGSEGV received at time=1 on cpu 1 ***\nPC: @     0x7f01  (unknown)  (unknown)\n"
    "    @     0x7f02        208  absl::lts_1::AbslFailureSignalHandler()\n"
    "    @     0x7f03         64  fft::Plan::run()\n": ("segfault", "segfault in fft::Plan::run"),
    "Caught signal 11\n./a(_Z8OnSignali+0x25)[0x55]\n/lib/libc.so.6(+0x3c050)[0x7f]\n"
    "./a(_ZN3fft4readEPi+0xc)[0x55]\n./a(main+0x93)[0x55]": ("segfault", "segfault in fft::read"),
    "==1==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x60 at pc 0x7f\n"
    "    #0 0x7f in __interceptor_memcpy ../libsanitizer/a.inc:8\n"
    "    #1 0x56 in std::vector<int>::at(unsigned long) /usr/include/c++/12/vector:4\n"
    "    #2 0x56 in void copy_rows<float>(int) /src/rows.cc:19\n": (
        "sanitizer",
        "heap-buffer-overflow in copy_rows (rows.cc)",
    ),
    "AssertionError: drift 0.31 is above the limit 0.01": (
        "numerical",
        "wrong result: drift 0.31 is above the limit 0.01",
    ),
    "RuntimeError: needs triton>=3.6.0, found 3.4.0": (
        "other",
        "RuntimeError: needs triton>=3.6.0, found 3.4.0",
    ),
    "AssertionError: '1.5' != '1.50'": ("other", "AssertionError: '1.5' != '1.50'"),
    "The following tests FAILED:\n\t  6 - reduce (Timeout)\n": ("timeout", "hang: reduce timed out"),
}


def cause_of(folder, log, outcome="failed"):
    [cause] = judge(write_job(folder, [Ran("t", outcome, log)])).causes
    return cause


@pytest.mark.parametrize("log", FORMS, ids=range(len(FORMS)))
def test_a_form_is_named_after_its_first_and_innermost_event(tmp_path, log):
    stamped = "".join(f"2026-01-02T03:04:05.6Z 12: {line}\n" for line in log.split("\n"))
    for name, text in (("plain", log), ("stamped", stamped)):
        cause = cause_of(tmp_path / name, text)
        assert (cause.kind, cause.name) == FORMS[log]


def test_ranks_that_print_at_once_are_read_apart(tmp_path):
    pairs = zip(WRAPPER.splitlines(), CHILD.splitlines(), strict=True)
    assert (
        cause_of(tmp_path, "".join(f"[rank0]: {a}\n[rank1]: {b}\n" for a, b in pairs)).name
        == "KeyError: 'scale'"
    )


def test_a_crash_in_a_library_is_one_cause_named_after_what_was_called(tmp_path):
    def crash(name, called):
        frames = [("/v/site-packages/lib/low.py", "launch"), ("/v/site-packages/lib/api.py", called)]
        stack = "".join(f'  File "{path}", line 1 in {function}\n' for path, function in frames)
        return Ran(name, "crashed", f"Fatal Python error: Aborted\n\nCurrent thread 0x1:\n{stack}")

    alike = Concluded(write_job(tmp_path / "alike", [crash("a", "fft"), crash("b", "fft")]))
    assert set(alike.causes.values()) == {"abort in fft (api.py), inside launch"}
    mixed = Concluded(write_job(tmp_path / "mixed", [crash("a", "fft"), crash("b", "eigh")]))
    assert set(mixed.causes.values()) == {"abort in launch (low.py)"}


def test_a_hang_is_not_named_after_itself(tmp_path):
    stack = 'Thread 0x1 (most recent call first):\n  File "/src/ops.py", line 1 in hang\n'
    assert cause_of(tmp_path, stack, "timeout").name == "hang in ops.py"


def test_one_null_pointer_is_one_cause_in_all_modes(tmp_path):
    report = (
        "==1==ERROR: AddressSanitizer: SEGV on unknown address 0x0\n    #0 0x1 in read_plan /src/plan.c:4\n"
    )
    crashed = {"signal": "SIGSEGV"}
    write_job(tmp_path, [Ran(name, "crashed", attempt=crashed) for name in "ab"], "plain")
    report += "--- Captured stderr call ---\nFatal Python error: Aborted\n"
    aborted = {"signal": "SIGABRT"}
    write_job(tmp_path, [Ran(name, "crashed", report, attempt=aborted) for name in "ab"], "asan")
    [cause] = judge(tmp_path).causes
    assert (cause.name, len(cause.tests)) == ("segfault in read_plan (plan.c)", 4)


@pytest.mark.parametrize("style", ["long", "short", "native", "line", "no"])
def test_pytest_hands_over_its_exceptions_whatever_its_style(project, style):
    suite = """
        import multiprocessing, subprocess, sys
        def work(n): raise ValueError(f"bad shard {n}")
        def test_chain():
            try: {}["scale"]
            except KeyError as error: raise RuntimeError("no model") from error
        def test_pool():
            with multiprocessing.get_context("fork").Pool(1) as pool: pool.map(work, [3])
        def test_child():
            assert subprocess.run([sys.executable, "-c", "1 / 0"]).returncode == 0
        def test_survived():
            subprocess.run([sys.executable, "-c", "1 / 0"])
            assert len("ab") == 3
        def test_drift():
            drift = 0.5
            assert drift < 1e-3, "it drifts"
    """
    done = project.write({"test_a.py": suite}).cli("test", "--workers", 1, "--", f"--tb={style}")
    assert [test["cause"] for test in done.results["tests"]] == [
        "KeyError: 'scale'",
        "ValueError: bad shard 3",
        "ZeroDivisionError: division by zero",
        "assert 2 == 3",
        "wrong result in drift: it drifts",
    ]


@pytest.mark.parametrize(("folder", "least"), [("rocm-logs", 26), ("ci-logs", 31), ("ci-logs-2", 25)])
def test_public_logs_get_their_labels(samples, tmp_path, folder, least):
    with (samples / folder / "labels.tsv").open() as file:
        labels = {row["file"]: row["kind"] for row in csv.DictReader(file, delimiter="\t")}
    kinds = {name: cause_of(tmp_path / name, (samples / folder / name).read_text()).kind for name in labels}
    assert sum(kinds[name] == kind for name, kind in labels.items()) >= least, kinds


LINES = sorted({line for log in (*FORMS, MEMORY_FAULT) for line in log.split("\n")})
ODD = ["E   ", "E", ">   x", "--- Captured stderr call ---", "nan", "1e999 < 0.0", "9" * 5000, "0.", 'File "']


@settings(max_examples=150, derandomize=True)
@given(st.integers(0, 2**32))
def test_any_mixture_of_the_forms_has_a_cause_and_is_the_same_as_itself(tmp_path_factory, seed):
    chance, home = random.Random(seed), tmp_path_factory.mktemp("mixed")

    def line():
        text, cut = chance.choice(LINES + ODD), chance.randrange(60)
        return chance.choice(
            [text, text, text[:cut], text[cut:], chance.choice(ODD) + text, text + chance.choice(ODD)]
        )

    pieces = (
        chance.choice([line(), line(), chance.choice(list(FORMS))]) for _ in range(chance.randrange(12))
    )
    test = Ran("t", chance.choice(["failed", "crashed", "timeout"]), "\n".join(pieces))
    done = Concluded(write_job(home / "now", [test]), baseline=write_job(home / "base", [test]))
    assert done.causes["t"].strip() and not done.results["tests"][0]["new"]


def test_memory_grows_no_faster_than_the_log():
    def peak(times):
        text = "\n".join(FORMS) * times
        tracemalloc.start()
        read_events(Log(text))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most / len(text)

    peak(1)
    assert peak(40) < 30
