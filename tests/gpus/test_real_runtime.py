"""rocm-ci against AMD's own ROCr and HIP, which run on the rig's stand-in for the driver."""

import json
import re
import sys

import pytest

from rocm_ci.terms import CUDA, HIP, ROCR
from support.builds import CONFIG, configure
from support.project import COMMAND
from support.rig.host import RUNTIME

full = pytest.mark.full
RUN = ("run", "--python", sys.executable)
CARDS = ["0000:05:00", "0000:27:00", "0000:47:00", "0000:65:00"]  # Unpartitioned, they are nodes 2 to 5.
CPX = {"name": "4xmi300x-cpx"}


def write(project, suite, stages=None, **keys):
    stages = {name: {"pytest": "", **stage} for name, stage in (stages or {"unit": {}}).items()}
    project.write({"test_it.py": suite, CONFIG: json.dumps({"stages": stages, **keys})})


def hip_sees(host, env=None):
    run = host.run(sys.executable, "-m", "hip", env=env)
    assert run.code == 0, run
    return run.stdout.split()


def cards_of(addresses):
    return [address.partition(".")[0] for address in addresses]


def listed(host, env=None):
    """The GPUs of `rocm-ci devices`, as pairs of a card and a number."""
    lines = re.findall(r"card (\S+) .* GPU ([\d,]+)$", host.cli("devices", env=env).stdout, re.MULTILINE)
    return [(card, int(number)) for card, numbers in lines for number in numbers.split(",")]


def warnings(run):
    return [problem["message"] for problem in run.results["problems"] if not problem["red"]]


@full
@pytest.mark.parametrize(
    "shape", [{}, {"denied": [2, 4]}, {"missing": [3]}, CPX, {**CPX, "denied": range(2, 13), "missing": [20]}]
)
def test_devices_numbers_the_gpus_as_hip_does(rig, shape):
    host = rig(**shape)
    seen = cards_of(hip_sees(host))
    assert seen
    assert listed(host) == [(card, number) for number, card in enumerate(seen)]


ROCR_GRANTS = [
    "",
    "3,1",
    "0x2",
    "+1",
    "1,,2",
    "01",
    "08",
    "-0",
    "1,-1,2",
    "1,1,2",
    " 1 , 2",
    "1, ,2",
    "2,9,1",
]
HIP_GRANTS = ["", "3,1", "0x2", "+1", "1,,2", "01", "1,-1,2", "1,1,2", "1, 2", "2,9,1"]
ROCR_GRANTS += ["1,", "1, ", ",1", "1,9,,2", "0,1,2,3,,"]
UUID_GRANTS = ["GPU-a200000000000300,0", "GPU-A200000000000300", "gpu-a2", "GPU-a1", "GPU-a", "GPU-", "1x"]


@full
def test_a_grant_is_read_as_the_runtime_reads_it(rig):
    host = rig()
    grants = [
        *({ROCR: value} for value in ROCR_GRANTS + UUID_GRANTS),
        *({HIP: value} for value in HIP_GRANTS + UUID_GRANTS),
        {CUDA: "2,0"},
        {HIP: "1", CUDA: "2"},
        {HIP: "", CUDA: "2"},
        {ROCR: "3,1,2", HIP: "2,0"},
        {ROCR: "3,1", CUDA: "1"},
    ]
    ours, theirs = {}, {}
    for grant in grants:
        run = host.run(sys.executable, "-m", "hip", env=grant)
        if "Assertion" in run.stderr and not all(map(str.strip, grant[ROCR].split(","))):
            continue  # Debian builds ROCr with assertions, and an empty entry fails one.
        assert run.code == 0, run
        theirs[str(grant)] = cards_of(run.stdout.split())
        ours[str(grant)] = [card for card, _ in listed(host, grant)]
    assert ours == theirs


NOTES_ITS_GPUS = """
    import hip, os, pytest

    with open(os.environ["STAGE"] + ".seen", "a") as file:
        print(*hip.seen(), file=file)

    @pytest.mark.parametrize("number", range(4))
    def test_it(number, record_property):
        record_property("seen", " ".join(hip.seen()))
"""
# For each kind of lease: its keys, and how many GPUs it holds out of a grant.
LEASES = {
    "default": ({}, lambda granted: 1),
    "pair": ({"gpus": 2}, lambda granted: 2),
    "all": ({"gpus": "all"}, len),
    "cpu": ({"gpus": 0, "workers": 1}, lambda granted: 0),
    "dense": ({"workers-per-card": 2}, lambda granted: 1),
}


@pytest.mark.parametrize(
    ("pin", "shape", "grant"),
    [
        ("both", {"denied": [2]}, {ROCR: "2,0"}),
        *(
            pytest.param(pin, shape, grant, marks=full)
            for pin in ("both", "rocr", "hip")
            for shape, grant in [
                ({"missing": [3]}, {HIP: "2,1"}),
                ({**CPX, "denied": range(2, 13)}, {ROCR: "1,2,9,10", HIP: "3,0,1"}),
            ]
        ),
    ],
)
def test_hip_sees_just_the_lease(rig, project, pin, shape, grant):
    host = rig(**shape)
    everything, granted = hip_sees(host), hip_sees(host, grant)
    stages = {name: {**keys, "env": {"STAGE": name}} for name, (keys, _) in LEASES.items()}
    write(project, NOTES_ITS_GPUS, stages, pin=pin)
    run = host.cli(*RUN, env=grant)
    assert (run.code, run.totals) == (0, {"passed": 4 * len(LEASES)}), run
    for name, (_, size) in LEASES.items():
        for line in (project.path / f"{name}.seen").read_text().splitlines():
            assert len(line.split()) == size(granted), name
            assert set(line.split()) <= set(granted), name
    for test in run.results["tests"]:
        [attempt] = test["attempts"]
        leased = [everything[int(device)] for device in attempt["devices"]]
        assert dict(attempt["properties"])["seen"].split() == leased


@pytest.mark.parametrize(
    ("fault", "words", "kind"),
    [
        ("page", "Page not present", "gpu-memory-fault"),
        pytest.param("read-only", "read-only page", "gpu-memory-fault", marks=full),
        pytest.param("ecc", "ECC", "gpu-memory-fault", marks=full),
        pytest.param("ecc-reset", "ECC", "gpu-memory-fault", marks=full),
        pytest.param("hang", "GPU Hang", "gpu-hang", marks=full),
    ],
)
def test_the_runtimes_own_fault_gets_its_cause(rig, project, fault, words, kind):
    write(project, f"import hip\ndef test_it():\n    hip.seen()\n    hip.fault({fault!r}, node=2)\n")
    run = rig().cli(*RUN, env={ROCR: "0"})
    assert (run.code != 0, run.totals) == (True, {"crashed": 1}), run
    assert words in run.log("test_it", 0)
    [cause] = run.results["causes"]
    assert cause["kind"] == kind
    assert ("RAS counters" in json.dumps(cause)) == (words == "ECC")


# Once every worker is in a test, one of them has a GPU reset. Later attempts pass if they have a GPU.
MEETS_A_RESET = """
    import hip, os, pathlib, pytest, time

    WORKERS, here = int(os.environ["WORKERS"]), pathlib.Path()

    @pytest.mark.parametrize("number", range(WORKERS))
    def test_it(number):
        assert hip.seen()
        if (here / "was-reset").exists():
            return
        (here / f"{number}.running").touch()
        while len(list(here.glob("*.running"))) < WORKERS:
            time.sleep(0.02)
        if number == 0:
            (here / "was-reset").touch()
            hip.reset(int(os.environ["NODE"]))
        time.sleep(20)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("shape", "grant", "node", "card"),
    [
        ({"denied": [2]}, "0,1,3,4", 5, CARDS[3]),
        pytest.param({}, "7,6,5,4", 2, CARDS[0], marks=full),
        pytest.param({"missing": [2, 3]}, "2,3,4,5", 5, CARDS[3], marks=full),
        pytest.param(
            {"name": "8xmi300x-cpx", "denied": range(2, 12)}, "22,30,38,46", 19, CARDS[2], marks=full
        ),
    ],
)
def test_the_reset_of_another_jobs_gpu_is_one_warning(rig, project, shape, grant, node, card):
    project.write({"test_it.py": MEETS_A_RESET})
    host = rig(**{"name": "8xmi300x", **shape})
    run = host.cli("test", "--workers", "4", "--flaky-is-red", env={ROCR: grant, "WORKERS": 4, "NODE": node})
    assert (run.code, run.totals, run.red_problems) == (0, {"flaky": 4}, []), run
    [warning] = warnings(run)
    assert f"(card {card})" in warning and "4 workers" in warning


@full
def test_the_reset_of_our_own_gpu_spares_the_other_cards(rig, project):
    write(project, MEETS_A_RESET, {"unit": {"workers": 4}})
    run = rig().cli(*RUN, env={"WORKERS": 4, "NODE": 3})
    others = [test for test in run.results["tests"] if test["attempts"][0]["devices"] != ["1"]]
    assert [test["outcome"] for test in others] == ["flaky"] * 3, run
    [warning] = [warning for warning in warnings(run) if "was reset" in warning]
    assert f"GPU 1 (card {CARDS[1]})" in warning
    problems = " ".join(problem["message"] for problem in run.results["problems"])
    assert [card for card in CARDS if card in problems] == [CARDS[1]]


@full
def test_a_job_that_starts_during_a_reset_waits_and_then_uses_the_gpus(rig, project):
    write(project, "import hip\ndef test_it():\n    assert hip.seen()\n")
    locked = 'python -c "import hip; hip.lock(4); assert not hip.seen()" && exec "$@"'
    run = rig().run("sh", "-c", locked, "sh", *COMMAND, *RUN)
    assert (run.code, run.totals, run.results["problems"]) == (0, {"passed": 1}, []), run
    assert run.test("test_it")["attempts"][0]["devices"]


# HIP starts without a GPU, while the variables look right before and after.
FINDS_NO_GPU = """
    import hip, os, pytest

    def gpus():
        lease = os.environ["ROCR_VISIBLE_DEVICES"]
        os.environ["ROCR_VISIBLE_DEVICES"] = ""
        found = hip.seen()
        os.environ["ROCR_VISIBLE_DEVICES"] = lease
        return found

    {at_import}

    def test_gpu():
        if not gpus():
            pytest.skip("no GPU")

    def test_cpu():
        pass
"""


@full
@pytest.mark.parametrize("at_import", ["gpus()", ""])
def test_a_worker_whose_hip_finds_no_gpu_is_not_green(rig, project, at_import):
    write(project, FINDS_NO_GPU.format(at_import=at_import))
    host = rig()
    run = host.cli(*RUN, env={ROCR: "0,1"})
    assert run.code != 0 and "found no GPU" in run.stdout + run.stderr, run
    write(project, FINDS_NO_GPU.format(at_import=at_import), **{"check-gpu-use": False})
    run = host.cli(*RUN, env={ROCR: "0,1"})
    assert (run.code, run.totals) == (0, {"passed": 1, "skipped": 1}), run


@full
def test_gpu_use_is_judged_on_the_whole_stage_and_not_on_its_rerun(rig, project):
    suite = """
        import hip, os

        def test_gpu():
            assert "ON_CPU" in os.environ or hip.seen()

        def test_cpu():
            assert os.path.exists("mended")
    """
    write(project, suite)
    host = rig()
    assert host.cli(*RUN).blocking == {"test_cpu"}
    project.write({"mended": ""})
    run = host.cli("rerun", "rocm-ci-results")
    assert (run.code, run.red_problems) == (0, []), run
    run = host.cli(*RUN, env={"ON_CPU": 1})
    assert run.code != 0 and "held GPUs" in run.red_problems[0], run


@full
def test_asan_does_not_report_a_hiprtc_compile_in_a_thread(rig, project):
    program = """
        import concurrent.futures, ctypes, hip

        ctypes.CDLL("./instrumented.so")
        assert hip.seen()
        with concurrent.futures.ThreadPoolExecutor() as threads:
            threads.submit(hip.compile_kernel).result()
    """
    project.write({"compile.py": program, "first.c": "int first(int *numbers) { return *numbers; }\n"})
    stages = {"compile": f"{sys.executable} compile.py"}
    build = "cc $CFLAGS -shared -fPIC first.c -o instrumented.so"
    host = rig()
    # As in an active conda environment, whose libraries need its own, newer libstdc++.
    env = {"CONDA_PREFIX": str(RUNTIME)} if host.runtime == RUNTIME else {}
    configure(project, stages, {"sanitizer": "address"}, build=build, env=env)
    run = host.cli(*RUN)
    assert (run.code, run.outcomes) == (0, {"compile": "passed"}), run
