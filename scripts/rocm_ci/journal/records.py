"""The journal's records, and how each becomes one line of JSON.

A journal is a series of executions. Each begins with an `Execution`, and the records after a `StageStart`
belong to that stage. A record that is added here is known to the reader and the writer alike.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct, field

from rocm_ci.errors import ProblemCode
from rocm_ci.plan import JobId, JobPlan, KnownIssue, Traits, VerdictSettings

JOURNAL = "journal.jsonl"
OPENING = b'{"event":"job"'  # How every execution begins.
JOURNAL_FORMAT = 3  # `upgrade` says what formats 1 and 2 lack.
IMPORTED = "imported"  # The mode and the kind of stage of the tests that another tool ran.
SHORT_HASH = 12
UNTRACKED = "?"  # Begins the digest of a file that git does not track.

Outcome = Literal[
    "passed", "failed", "error", "skipped", "xfailed", "xpassed", "flaky", "crashed", "timeout", "not-run"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES = frozenset({"failed", "error", "crashed", "timeout"})
RED = FAILURES | {"not-run"}
GPU_TIME_USES = ("tests", "start-up", "hangs", "retries", "idle")

Severity = Literal["warning", "red", "unsound"]
Source = Literal["the history", "the baseline"]
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e11)]  # Bounded, so that damage never reaches a report.
TestKey = tuple[str, int]  # A test within one stage: its id and its occurrence.
# All but the first are reported in place of tests: a file that could not be listed or skipped itself,
# a program that runs tests by itself, and a stage that never listed its tests.
TestKind = Literal["test", "file", "program", "stage"]


class Record(Struct, tag_field="event", omit_defaults=True, repr_omit_defaults=True):
    """One line of the journal."""


class Commit(Struct, omit_defaults=True):
    """What reports tell of a commit, and its place on its branch."""

    subject: str = ""
    author: str = ""
    parents: tuple[str, ...] = ()  # Short hashes: its first parent, that one's, and so on.


class Base(Struct, omit_defaults=True):
    """The commit that a change is built on."""

    commit: str
    parents: tuple[str, ...] = ()  # As in `Commit`.


class Execution(Record, tag="job"):
    """One run or rerun of a job."""

    id: JobId
    token: str  # Unique to this execution; its logs are under `logs/<token>/`.
    format: int = 0  # The writer fills it in.
    continues: str | None = None  # In a rerun, the token of the execution that it adds to.
    started: Seconds = 0.0
    commit: str | None = None
    image: str | None = None
    directory: str = ""  # Where the project's commands ran.
    repository: str = ""  # The root of its checkout.
    url: str | None = None  # Of the repository, where it is known.
    host: str = ""
    pid: int | None = None
    arch: str | None = None  # None on a host without GPUs.
    gpus: tuple[str, ...] = ()  # The host's, named as in `Attempt.devices`.
    flags: tuple[str, ...] = ()  # The inputs that a command needs to run one of its tests again.
    container_options: tuple[str, ...] | None = None  # Docker's. None: it was given no container.
    simulated: bool = False
    hash_seed: int | None = None
    seed: int = 0  # For plugins that shuffle tests.
    plan: JobPlan | None = None  # None for imported results.
    rules: list[KnownIssue] = []
    mode_stages: tuple[str, ...] = ()  # All stages of the mode, those of other jobs included.
    followed_by: tuple[str, ...] = ()  # The stages of the jobs that the same command has yet to run.
    flaky_is_red: bool = False
    allow_failure: bool = False
    may_fail: tuple[str, ...] = ()  # The stages that are allowed to fail by themselves.
    old_is_red: bool = False  # It tests a branch itself, so `fail-on: new` does not apply.
    partial: str | None = None  # Why this can never be the verdict on a commit.
    edits: dict[str, str] | None = None  # Digests of the files that differ from the commit. None: unknown.
    code_changed: bool = False  # Since the execution that it continues.
    no_build: bool = False  # It reused an earlier run's environment.
    about_commit: Commit | None = None
    base: Base | None = None
    workflow: str = ""  # The file that called rocm-ci, from the repository's root.
    serial: int = 0  # The id of the workflow's run, which tells the order of runs that overlap.
    inputs: dict[str, Any] = {}  # What chose its config and overruled it, to do the same for the base.
    started_in: str = "."  # The folder that those are relative to, from the repository's root.
    inputs_digest: str = ""  # Of all that shapes its tests and is in no commit.
    # The reader adds to these from the execution's later records.
    versions: dict[str, str] = {}  # Of ROCm, Python and key packages.
    written: dict[str, str] = {}  # As in `Written`.
    own_versions: tuple[str, ...] = ()  # As in `Versions`.
    ended: Seconds | None = None


class StageStart(Record, tag="stage"):
    """Opens a stage."""

    name: str
    kind: str = "pytest"  # The framework's name, or `IMPORTED`.
    traits: Traits = Traits()
    allow_empty: bool = False
    multi_gpu_default: bool = False  # The built-in stage that selects by the `multiaccelerator` mark.
    reproduce: tuple[str, ...] = ()  # A command line; the argument "{test}" is in place of a test's id.
    env: dict[str, str] = {}  # As configured, without secrets.
    whole: bool = True  # False when a rerun runs only some of its tests.
    skipped: bool = False  # It was left out, since the runner has too few GPUs.
    instrumented: bool | None = None  # False where a sanitizer is on, until an `Instrumented` follows.
    started: Seconds = 0.0


class ListedTest(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a framework knows of a test before it runs."""

    id: str
    occurrence: int = 0
    line: int | None = None
    function: str = ""  # The id that it shares with the other cases of its test function, if it has any.
    kind: TestKind = "test"
    no_cases: bool = False  # It is reported in place of its function's cases, whose list is empty.


class Listed(Record, tag="listed"):
    """Tests that must run, by file. It is one record, so that a killed run lists all of them or none."""

    files: list[tuple[str | None, list[ListedTest]]]


class Collection(Record, tag="collection"):
    """What all shards of this stage must add up to."""

    size: int
    digest: int


class Matched(Record, tag="matched"):
    """The names from `--test` for which this stage has tests, in whichever shard."""

    names: list[str]


class Deselected(Record, tag="deselected"):
    """Tests that the stage has, and that its own arguments left out."""

    ids: list[str]


class Groups(Record, tag="groups"):
    """The tests that a card listed as having to run in one process. Those of this job are yet to run so."""

    members: list[list[TestKey]]


class Raised(Struct, array_like=True, gc=False):
    """One exception of a failure, where the framework hands it over as data."""

    kind: str
    message: str
    frames: tuple[tuple[str, str], ...]  # The innermost functions and their files, innermost first.
    statement: tuple[str, ...]  # The test's line that failed, after those of the same shape above it.
    items: int = 0  # In the collections that a failed assertion names. Its message shows only the first few.


class Failure(Struct, omit_defaults=True):
    """What a rule covers: one failed phase or subtest of an attempt, or its process's ending."""

    outcome: Outcome
    message: str = ""
    log: str | None = None  # Its own evidence. None: the attempt's log. Empty: it has only its message.
    own_files: bool = True  # False where other red cases left files in the same folder.
    raised: tuple[Raised, ...] = ()  # Innermost first.
    times: int = 1  # How often the attempt had it, word for word.
    part: str = ""  # The test inside a script, or the section of a case, that had it.


class Attempt(Record, tag="attempt", gc=False):
    """One run of one test. It lists the test too, if no `Listed` has."""

    outcome: Outcome
    seconds: Seconds = 0.0
    started: Seconds = 0.0  # Seconds since the epoch; 0 when unknown.
    devices: tuple[str, ...] = ()
    worker: int | None = None  # Counts the stage's processes from 0.
    slot: int | None = None  # The lane that this worker and its replacements ran in.
    signal: str | None = None
    pid: int | None = None  # Of a process that crashed or hung.
    phase: str | None = None  # import, setup, call or teardown; or unfinished, if tests after it never ran.
    message: str = ""  # One line. For a skip, its reason.
    log: str | None = None  # Relative to the result folder, as `files` is.
    files: str | None = None  # A folder with what the test left in $ROCM_CI_TEST_DIR.
    location: tuple[str, int] | None = None  # The failing line, from `Execution.directory`.
    properties: tuple[tuple[str, str], ...] = ()
    shortened: bool = False  # It timed out under a shorter limit, since other cases of its function hung.
    experiment: bool = False  # Beyond the user's reruns: its pass counts only if the finding explains it.
    conclusive: bool = False  # No later pass makes up for this failure, as for a sanitizer's report.
    signature: str | None = None  # The known kind of failure that steered its retry.
    may_be_the_card: bool = False  # Its signature points at the device.
    bystander: bool = False  # Another card's reset ended it, so any later attempt takes its place.
    # For a GPU fault, or a hang that is not yet traced: tests before it in its process. Since one
    # of them may have launched the kernel, no later pass makes up for it.
    suspects: tuple[TestKey, ...] = ()
    # Empty where its one failure has the attempt's own message and log.
    failures: tuple[Failure, ...] = field(default=(), name="faults")
    raised: tuple[Raised, ...] = ()  # Of that one failure.
    status: int | None = None  # The exit status of the program that ran this case, if it is known.
    lazy: bool = False  # Its worker had imported only the files that it was handed.
    script_unfinished: bool = False  # The script of its stage stopped before its last command.
    never_ran: bool = False  # The test's body did not run, though its outcome and phase may not say so.
    revision: int = 0  # How often its job's code had changed. Set only by the reader.
    test: TestKey | None = None  # Set only in the journal.

    @property
    def ran_body(self) -> bool:
        return not (
            self.never_ran or self.outcome in ("skipped", "not-run") or self.phase in ("import", "setup")
        )

    @property
    def all_failures(self) -> tuple[Failure, ...]:
        if self.outcome not in FAILURES:
            return ()
        return self.failures or (Failure(self.outcome, self.message, raised=self.raised),)


class Finding(Record, tag="finding"):
    """What the retries of one test showed."""

    kind: Literal[
        "reproducible",
        "device",
        "contention",
        "passed in a fresh process",
        "passed in place",
        "skip depends on the process",
        "late GPU fault",
    ]
    message: str
    explained: bool = field(default=False, name="excused")  # Controls showed that the test is not to blame.
    neighbours: tuple[str, ...] = ()  # Tests that shared its card.
    predecessors: tuple[str, ...] = ()  # The last tests that ran before it in its process.
    test: TestKey | None = None  # Set only in the journal.


class Withdrawn(Record, tag="withdrawn"):
    """Takes back what proves too little: each test's last attempt, or with `whole` the tests."""

    tests: list[TestKey]
    whole: bool = False


class InDoubt(Record, tag="in-doubt"):
    """A card or a reset may have ended these tests' last attempts, and the stage made no further one."""

    tests: list[TestKey]


class SharedFixture(Record, tag="teardown"):
    """A worker set up, or else tore down, a fixture that the tests under `scope` share."""

    worker: int
    scope: str
    set_up: bool = field(name="owed")


class CoverageDue(Record, tag="coverage"):
    """The job has a threshold of coverage that is yet to be judged, or else has now been."""

    due: bool = field(name="owed")


class Instrumented(Record, tag="instrumented"):
    """The stage loaded code that was built with the sanitizer."""


class BuiltInstrumented(Record, tag="built-instrumented"):
    """The project has such code, though the stage loaded none. Only a run that `paths` chose looks for it."""


class UsedGpu(Record, tag="used-gpu"):
    """Whether the stage used the GPUs that it held. Once is enough."""

    used: bool


class FlakyIsRed(Record, tag="flaky-is-red"):
    """The stage's own arguments make a flaky test red."""


class WorkersChosen(Record, tag="density"):
    """The count of workers that `auto` came to."""

    workers: int
    settled: bool


class Versions(Record, tag="versions"):
    versions: dict[str, str] = {}
    own: tuple[str, ...] = ()  # Those that may differ from the base's because of the change.


class BaseResult(Struct, omit_defaults=True):
    """The attempts at one test on the base. There are none if the base lacks it."""

    stage: str
    test: TestKey
    outcomes: tuple[Outcome, ...] = ()
    keys: tuple[str, ...] = ()  # Of each attempt that failed.
    after: int = 0  # So many tests ran before it in its process, as they had on the change.
    log: str | None = None  # Of its first failure.


class BaseTried(Record, tag="base-tried"):
    """What came of running tests on the base."""

    results: list[BaseResult] = []
    ran: dict[str, list[TestKey]] = {}  # By command stage: all the tests that it ran there.
    obstacle: str = ""  # Why there are no more. It goes on from "The base could not be tried:".
    seconds: Seconds = 0.0


class Written(Record, tag="written"):
    """The files of the checkout that changed during this execution, with the digests that it left."""

    files: dict[str, str]


class GpuTime(Record, tag="gpu-time"):
    seconds: dict[str, Seconds]  # By the keys of GPU_TIME_USES.
    restarts: Seconds = 0.0  # The part of start-up that replacement workers took.
    lazy: bool = False


class ProblemFound(Record, tag="problem"):
    """Something went wrong that is no single test's failure."""

    message: str
    severity: Severity = "red"
    code: ProblemCode = "other"
    log: str | None = None
    interruption: bool = False  # It only cut the run short, so running the rest makes up for it.


class Noted(Record, tag="notice"):
    """Worth knowing, though nothing went wrong."""

    message: str


class Warned(Record, tag="label"):
    """A qualification that the verdict must carry."""

    message: str = field(name="label")


class StageEnd(Record, tag="stage-end"):
    ended: Seconds


class StageAbandoned(Record, tag="stage-abandoned"):
    """Closes a stage that could not go on, when the job does."""

    reason: str


class End(Record, tag="end"):
    """Closes an execution, which otherwise reads as cut short."""

    ended: Seconds


class Comparison(Record, tag="comparison"):
    """What some jobs are compared with. It may stand anywhere after them, and the highest rank counts."""

    token: str  # Unique to this record.
    jobs: tuple[str, ...]  # The tokens of their first executions.
    rank: int
    source: Source | None = None  # None: it leaves that as it was.
    settings: VerdictSettings = {}  # Flags of `report`, which overrule the plan.
    history: str = ""  # As JSON. Shards have the same one, and as text it is parsed only once.


class Merged(Record, tag="merged"):
    """The jobs above were reported as a whole, so a shard that is missing counts against them."""

    lasting: bool = True  # False: only until a further execution, since a lone shard's folder may be meant.
    whole: bool = True  # False takes back such a mark.


AnyRecord = (
    Execution | StageStart | Listed | Collection | Attempt | Finding | Withdrawn | SharedFixture
    | CoverageDue | Instrumented | UsedGpu | FlakyIsRed | WorkersChosen | Versions | GpuTime | ProblemFound
    | Noted | Warned | StageEnd | StageAbandoned | End | Comparison | Merged | Matched | Written
    | Deselected | BaseTried | BuiltInstrumented | Groups | InDoubt
)  # fmt: skip
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(AnyRecord).decode
_encode_lines = msgspec.json.Encoder().encode_lines
_Type = TypeVar("_Type")


def to_json(value: object) -> bytes:
    """msgspec refuses the lone surrogates that test ids may hold, and `json` escapes them."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def to_lines(values: Sequence[object]) -> bytes:
    """A line of JSON for each, made without a copy, since one that lists tests can be very long."""
    try:
        return _encode_lines(values)
    except UnicodeEncodeError:
        return b"".join(to_json(value) + b"\n" for value in values)


def from_json(data: bytes | str, kind: type[_Type]) -> _Type:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:  # Likewise.
        return msgspec.convert(json.loads(data), kind)


def decode(line: bytes) -> Record:
    """As `from_json`, without looking the type up for each of a million lines."""
    record: Record
    try:
        record = _decode(line)
    except msgspec.DecodeError:
        record = msgspec.convert(json.loads(line), AnyRecord)
    return record
