"""Everything that a worker and its supervisor say to each other.

A message travels as one line of JSON: its class's name, and the list of its fields.
"""

from typing import Literal, NamedTuple

from ....terms import OUR_GROUP

Excerpt = tuple[str, int, str]  # A text's head, how many characters are left out, and its tail.

# What a process is started for.
Role = Literal[
    "full",  # Collects everything, and runs tests.
    "builds-late",  # Imports every file, but builds the items only of those that it is handed.
    "lazy",  # Imports only the files that it is handed.
    "sample",  # Only tries whether one file can be imported.
    "controller",  # Runs no test, and lets plugins hear of all.
    "combine",  # Combines and reports the workers' coverage.
]

# Whether to wait for the GPUs after a test. `briefly` only finds out whether they are still busy.
Wait = Literal["yes", "no", "briefly"]

# From the supervisor.


class Spec(NamedTuple):
    """The first message: what kind of session to start."""

    role: Role
    args: tuple[str, ...]
    name: str  # As xdist names its workers.
    run_id: str
    workers: int | None  # The stage's count, if `-n` may change it.
    watches_gpu: bool
    unimportable: list[str]  # Files to leave out, since they ended another worker.
    scratch: str  # A folder that the stage's workers share.
    test_dir: str
    coverage_file: str
    peers: int  # How many processes run the stage's tests at once.
    seed: int  # For a plugin that shuffles.
    output_limit: int  # In bytes, for one test.
    rank: int | None = None
    waits_for_gpu: bool = False


class Combine(NamedTuple):
    """Follows the `Spec` of the session that combines coverage."""

    files: list[str]


class Sample(NamedTuple):
    """Answers `Candidates` with the file to import."""

    path: str


class ListTests(NamedTuple):
    """Asks for the collection."""


class RunTests(NamedTuple):
    """Run the first of these tests of one file, and the others for as long as they are prefetched."""

    path: str
    positions: list[int]
    last: bool  # No work is left after them.
    attempt: int
    ids: list[str] | None  # All of the file's tests, if this worker has not been told them.
    signature: int
    retried: list[int]  # The positions of those that may be tried again in place.
    sums: list[int]  # With `ids`: the checksums of their parameters.
    wait: Wait = "yes"


class TeardownJudged(NamedTuple):
    """Answers `TeardownFailed`."""

    unusable: bool  # The error has left the process so.


class Input(NamedTuple):
    """A worker's `workerinput`, pickled. The controller gives it, and the supervisor passes it on."""

    name: str
    data: str
    variables: dict[str, str | None]  # What the controller has set, or removed.


class Finish(NamedTuple):
    """Tear down and exit."""


# From the supervisor, to the controller.


class NodeUp(NamedTuple):
    """A worker wants its `Input`."""

    name: str


class NodeDown(NamedTuple):
    name: str
    output: str  # Its `workeroutput`, pickled. Empty if it died.


class Collection(NamedTuple):
    """The tests that this job runs, and the files that failed to collect or skipped, each with its text."""

    ids: list[str]
    files: list[tuple[str, str, str]]


class Attempted(NamedTuple):
    """One attempt of a test, for plugins to hear."""

    id: str
    location: tuple[str, int | None]
    reports: str  # Its worker's, pickled. Empty if that died.
    failure: str  # The log of a failure, in case the reports lack one.
    seconds: float
    final: bool


class Over(NamedTuple):
    """No more tests will run."""

    cut_short: bool
    whole: bool  # Every test that was collected has run.


# From the worker, while it starts.


class CannotStart(NamedTuple):
    has_pytest: bool  # If so, a conftest or a plugin raised.


class WantsWorkers(NamedTuple):
    """`-n` asks for another number of workers. The supervisor starts over."""

    number: int


class Configured(NamedTuple):
    """The settings in pytest's arguments and ini file that the supervisor honours."""

    dist: str | None = None
    maxfail: int = 0
    junit: str | None = None
    uncaptured: bool = False
    collect_only: bool = False
    fail_on_flaky: bool = False
    timeout_source: str = ""  # Where the second value of `timeout` comes from.
    timeout: tuple[float | None, float | None] = (None, None)  # The flag's value, and the ini file's.
    reruns: tuple[float | None, float | None] = (None, None)


class WantsInput(NamedTuple):
    """Its plugins need a controller, and it waits for its `Input`."""


class Note(NamedTuple):
    text: str


class Unmatched(NamedTuple):
    """The cases of this function have other values here than in the list, and only numbers to go by."""

    function: str


class CacheFolder(NamedTuple):
    path: str


class MeasuresCoverage(NamedTuple):
    """pytest-cov is on."""

    file: str
    has_threshold: bool


class Importing(NamedTuple):
    """The file that a crash or a hang would now be blamed on."""

    path: str | None
    id: str


class Candidates(NamedTuple):
    """The files that a sample can be chosen from."""

    paths: list[str]


class Thrown(NamedTuple):
    """One exception of a failure. The journal's `Raised` has the same fields."""

    kind: str
    message: str
    frames: tuple[tuple[str, str], ...]
    statement: tuple[str, ...]
    items: int


class Failure(NamedTuple):
    """One failed phase or subtest, with what it alone showed."""

    outcome: str
    message: str
    log: tuple[Excerpt, ...]
    raised: tuple[Thrown, ...] = ()


class Result(NamedTuple):
    """How a test ended, or the collection of a file."""

    outcome: str
    message: str = ""
    phase: str | None = None
    location: tuple[str, int] | None = None
    log: tuple[Excerpt, ...] = ()
    error: str = ""  # What an expected failure raised.
    may_rerun: bool = True
    properties: tuple[tuple[str, str], ...] = ()
    seconds: float | None = None
    left_files: bool = False
    next_output: int | None = None  # If it goes on to a prefetched test: where the next test's output begins.
    failures: tuple[Failure, ...] = ()  # Unless there is one, and the whole log is its evidence.
    reports: str = ""  # pytest's own, pickled, for the controller.
    absent: bool = False  # This worker did not collect the test.
    never_ran: bool = False  # It failed, or was expected to, and its body did not run.
    raised: tuple[Thrown, ...] = ()  # Of its one failure.


class Uncollected(NamedTuple):
    """A file or a folder that failed to collect, or skipped itself. Sent alone, it has ended the session."""

    id: str
    path: str
    result: Result


class Visible(NamedTuple):
    """The variables that choose GPUs, at the start and whenever they change."""

    variables: dict[str, str | None]


class Sees(NamedTuple):
    """HIP has started in the worker, and found this many GPUs."""

    gpus: int


class Collected(NamedTuple):
    """Says that the worker is ready for tests, and what it could not collect."""

    uncollected: list[Uncollected]
    size: int  # How many tests it has.
    digest: int  # Of their ids and groups.
    whole: bool = True  # It has put off no file.
    grouping: int = 0  # As in a `ListingSummary`.


ALIKE = f"{OUR_GROUP}alike "  # Begins the name of a group of cases that nothing tells apart.


class Marks(NamedTuple):
    timeout: float | None = None
    reruns: int | None = None
    groups: tuple[str, ...] = ()
    multi_gpu: bool = False
    no_cases: bool = False  # pytest made it up, since its function's list of parameters is empty.
    numbered: str = ""  # Its function, if the ids of that only number its cases.


class Listed(NamedTuple):
    """Each run of neighbouring tests from one file: its path and signature, and the tests.

    A test is its id, its line, the place of its function in `functions`, its marks, and the checksum of its
    parameters.
    """

    runs: list[tuple[str, int, list[tuple[str, int | None, int, Marks | None, int]]]]
    functions: list[str]  # Their ids. The first is empty, for a test that is the whole of its function.
    deselected: list[str]


# From the worker, while it tests.


class Shown(NamedTuple):
    """What a finished phase printed, which a crash in a later one would lose."""

    text: str
    failure: Failure | None


class TeardownDue(NamedTuple):
    """A fixture that tests share has been set up and has a teardown, or has been torn down."""

    scope: str  # The id of its class, module or package. Empty for the session.
    due: bool


class TearingDown(NamedTuple):
    """Says that the worker begins or ends the teardown of what earlier tests shared."""

    now: bool
    after: Result | None = None  # That of the test in hand, if the teardown follows it.


class InFixtures(NamedTuple):
    """The test's limit is for its call alone, and it enters or leaves its fixtures."""

    now: bool


class Interruptible(NamedTuple):
    """The test in hand is marked `xfail`, so it gets a signal at its time limit before it is killed."""


class Interrupted(NamedTuple):
    """That signal has raised in the test, whose teardown now follows."""


class StillBusy(NamedTuple):
    """A brief wait has found a kernel running."""


class TeardownFailed(NamedTuple):
    after: str
    message: str
    log: tuple[Excerpt, ...]


class HandsBack(NamedTuple):
    """Says that the worker will not run the test in hand."""

    # Imported alone, the file has other tests. Otherwise a teardown left the process unusable.
    file_differs: bool


class Halted(NamedTuple):
    reason: str
    red: bool


# From the worker, as it ends.


class Children(NamedTuple):
    """What else may have opened the driver, if the worker has not started HIP."""

    queried: bool  # It ran a tool such as rocminfo.
    others: bool  # Its tests ran anything else, or it has the driver open itself.


class Output(NamedTuple):
    """Its `workeroutput`, pickled."""

    data: str


class Warnings(NamedTuple):
    limit: int
    in_collection: int
    in_tests: int


class Coverage(NamedTuple):
    table: str
    total: float | None
    required: float | None
    too_low: bool


TYPES = {
    name: kind for name, kind in globals().items() if isinstance(kind, type) and hasattr(kind, "_fields")
}
