"""Random suites whose tests record what really happened to them, and a judge that reads only that record.

Every suite has troubles that its rules cover. An odd seed adds one trap, so that a single oversight is a
false green; the trap's own rules are random, and may or may not cover it.
"""

import json
import random
import signal
from dataclasses import dataclass, field

import pytest

from support.builds import FOUR_GPUS
from support.oracle import Oracle
from support.processes import wait_until

pytestmark = pytest.mark.sampled

KNOWN = "rocfft_plan_create failed"
HELPERS = f"""
import json, os, time, pytest
KNOWN, NEW = {KNOWN!r}, "something new"
SEES = os.environ["ROCR_VISIBLE_DEVICES"] != os.environ["SICK"]
def me():
    return os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
def note(what, *faults, id=None):
    with open("ledger", "a") as file:
        file.write(json.dumps(dict(id=id or me(), what=what, faults=faults, pid=os.getpid())) + "\\n")
def first_time():
    name = "once-" + me()
    return not os.path.exists(name) and not open(name, "w").close()
def failure(message, outcome="failed", printed=""):
    return outcome, message, printed
def throw(message):
    raise RuntimeError(message)
def ok(): note("pass")
def fail(message): note("fail", failure(message)); throw(message)
def crash(*before): note("fail", *before, failure("", "crashed")); os.abort()
def needs_gpu():
    if not SEES: note("blind"); pytest.skip("no GPU")
@pytest.fixture
def bad_teardown():
    yield
    throw(NEW)
@pytest.fixture(scope="module")
def pool():
    yield
    note("fail", id="leak found"); throw(KNOWN)
"""
# The rest of each kind's `def test_name`.
KINDS = {
    "pass": "(): ok()",
    "skip": "(): note('skip'); pytest.skip('not written yet')",
    "gpu": "(): needs_gpu(); ok()",
    "sizes": "(n): ok()",
    "known": "(): fail(KNOWN)",
    "flaky": "(): fail(NEW) if first_time() else ok()",
    "crash": "(): crash()",
    "hang": "(): note('fail', failure('', 'timeout')); time.sleep(60)",
    "gate": "():\n    if first_time(): open('waiting', 'w').close(); time.sleep(60)\n    ok()",
    "new": "(): fail(NEW)",
    "printed": "(): note('fail', failure(NEW, printed=KNOWN)); print(KNOWN); throw(NEW)",
    "teardown": "(bad_teardown): note('fail', failure(KNOWN), failure(NEW, 'error')); throw(KNOWN)",
    "subtest": """(subtests):
    note('fail', failure(KNOWN), failure(NEW))
    for message in (KNOWN, NEW):
        with subtests.test(): throw(message)""",
    "subtest_crash": "(subtests):\n    with subtests.test(): throw(KNOWN)\n    crash(failure(KNOWN))",
    "gpu_new": "(): needs_gpu(); fail(NEW)",
    "sizes_new": "(n): fail(NEW) if n == 2 else ok()",
    "leak": "(pool): note('leak')",
}
SIZES = "@pytest.mark.parametrize('n', range(3 if SEES else 1))\n"
MARKS = {"hang": "@pytest.mark.timeout(1)\n", "sizes": SIZES, "sizes_new": SIZES}
UNIMPORTABLE = "note('fail', failure(KNOWN, 'error'), id='test_import.py'); throw(KNOWN)\ndef test(): ok()\n"
MILD = ["pass", "skip", "gpu", "sizes", "known"] * 2 + ["flaky", "crash", "hang", "import"]
TRAPS = ["teardown", "gpu_new", "leak", "subtest", "sizes_new", "import", "subtest_crash"]
TRAPS += ["printed", "new", "crash", "hang", "flaky"]


@dataclass
class Suite:
    files: dict = field(default_factory=dict)
    planned: set = field(default_factory=set)
    rules: list = field(default_factory=list)
    reruns: int = 0
    loadfile: bool = False
    shards: int = 1
    sick: str = "none"
    signal: int | None = None

    def add(self, rng, kind):
        """Appends a test to some file, and returns what a rule would call it."""
        if kind == "import":
            self.files["test_import.py"] = UNIMPORTABLE
            self.planned.add("test_import.py")
            return "test_import.py"
        file, name = f"test_{rng.choice('abc')}.py", f"test_{len(self.planned):02}_{kind}"
        self.files[file] = f"{self.files.get(file, '')}{MARKS.get(kind, '')}def {name}{KINDS[kind]}\n"
        cases = ["[0]", "[1]", "[2]"] if kind.startswith("sizes") else [""]
        self.planned.update(f"{file}::{name}{case}" for case in cases)
        return f"{file}::{name}"

    def cover(self, rng, kind, name):
        by_name = {"test": name}
        options = {
            "known": [{"message": KNOWN}, {"log": KNOWN}, by_name],
            "crash": [{"outcome": "crashed"}, by_name],
            "hang": [{"outcome": "timeout"}, {"outcome": "timeout", **by_name}],
            "import": [by_name, {"log": KNOWN, **by_name}],
            "flaky": [] if self.reruns else [by_name],
        }.get(kind)
        self.rules += [rng.choice(options)] if options else []

    def tempt(self, rng, name):
        """A rule for the known text, and often a second one that comes near the trap."""
        outcome = {"outcome": rng.choice(["failed", "error", "crashed", "timeout"])}
        self.rules.append({rng.choice(["message", "log"]): KNOWN})
        near = [outcome, {"test": name, **outcome}, {"test": name, "message": KNOWN}]
        self.rules += rng.sample(near, rng.randint(0, 1))


def generate(seed):
    rng = random.Random(seed)
    suite = Suite(
        reruns=rng.choice([0, 1]),
        loadfile=rng.random() < 0.4,
        shards=rng.choice([1, 1, 2]),
        sick=rng.choice(["none", "0", "1"]),
        signal=rng.choice([None, None, signal.SIGTERM, signal.SIGKILL]),
    )
    kinds = ["pass"] * 4 + rng.choices(MILD, k=6) + ["gate"] * bool(suite.signal) + ["trap"] * (seed % 2)
    rng.shuffle(kinds)
    for kind in kinds:
        if kind == "trap":
            suite.tempt(rng, suite.add(rng, TRAPS[seed // 2 % len(TRAPS)]))
        else:
            suite.cover(rng, kind, suite.add(rng, kind))
    rng.shuffle(suite.rules)
    return suite


def run_shard(project, suite, number):
    """Whichever shard meets the gate is signalled there, and then rerun."""
    env, out, waiting = {**FOUR_GPUS, "SICK": suite.sick}, f"shard{number}", project.path / "waiting"
    args = ["--workers", 2, "--reruns", suite.reruns, "--rules", "rules.yml", "--out", out]
    args += ["--shard", f"{number}/{suite.shards}"] * (suite.shards > 1)
    job = project.start("test", *args, *["--", "--dist", "loadfile"] * suite.loadfile, env=env)
    try:
        wait_until(lambda: waiting.exists() or job.poll() is not None)
    finally:
        job.send_signal(suite.signal or signal.SIGKILL)  # Nothing, if it has ended.
    done = project.finish(job)
    if not waiting.exists():
        return done
    assert done.code != 0, done
    waiting.unlink()
    return project.cli("rerun", out, "--out", out, env=env)


def run(project, suite):
    rules = [{"name": f"rule {n}", "tolerate": True, **rule} for n, rule in enumerate(suite.rules)]
    project.write({name: f"from helpers import *\n{text}" for name, text in suite.files.items()})
    project.write({"helpers.py": HELPERS, "rules.yml": json.dumps(rules)})
    shards = [run_shard(project, suite, number + 1) for number in range(suite.shards)]
    return project.cli("report", *(shard.folder for shard in shards)) if shards[1:] else shards[0]


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 102))]
)
def test_green_agrees_with_what_really_happened(project, seed):
    suite = generate(seed)
    done = run(project, suite)
    oracle = Oracle(project.path / "ledger", suite.rules)
    objections = oracle.objections(suite.planned)
    print(suite, objections, done, sep="\n")

    assert sorted(test["id"] for test in done.results["tests"]) == sorted(suite.planned)
    for name, outcome in done.outcomes.items():
        claim = {"passed": {"pass", "leak"}, "flaky": {"pass"}, "skipped": {"skip"}}.get(outcome, {"fail"})
        assert outcome != "not-run", name
        assert claim & {attempt["what"] for attempt in oracle.attempts(name)}, f"{name} was never {outcome}"

    assert (done.code, done.results["verdict"]) in [(0, "green"), (1, "red")]
    if objections:
        assert done.code == 1, "a false green"
    elif not suite.signal:
        assert done.code == 0, "a false red"
    assert seed % 2 or not objections, "a suite with no trap was not run to green"
