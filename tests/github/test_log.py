import io

from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.github.log import ActionsDisplay, annotate, command
from rocm_ci.text import Scrubber

PIECES = [
    ":",
    "::",
    "#",
    "##",
    "[",
    "error",
    " ",
    "\t",
    "\n",
    "\r",
    "\x1b[0m",
    "\x85",
    "\u2028",
    "\xa0",
    "%0A",
    ",",
]
TRICKY = st.lists(st.sampled_from(PIECES)).map("".join)


def commands_in(log):
    """As the runner finds them."""
    lines = log.replace("\r", "\n").split("\n")
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line]


@given(TRICKY, TRICKY)
def test_only_our_groups_are_commands(title, text):
    stream = io.StringIO()
    display = ActionsDisplay(stream, Scrubber())
    with display.section(title):
        display.say(text)
    opening, closing = commands_in(stream.getvalue())
    assert opening.startswith("::group::") and "##[" not in opening
    assert closing == "::endgroup::"


@given(TRICKY, TRICKY)
def test_an_annotation_is_one_command_with_its_own_properties(message, title):
    line = command("error", message, title=title, file=None, line=3)
    assert commands_in(line) == [line]
    assert [pair.partition("=")[0] for pair in line.split("::")[1].split(",")] == ["error title", "line"]


def test_ordinary_text_is_unchanged_and_secrets_are_not():
    stream = io.StringIO()
    ActionsDisplay(stream, Scrubber(["hunter2"])).say("a.py::test[x] # hunter2\n::set-output name=a::b")
    assert stream.getvalue() == "a.py::test[x] # ***\n:\\:set-output name=a::b\n"


def test_an_annotation_fits_githubs_limit(capsys):
    annotate("error", "x" * 10_000)
    assert capsys.readouterr().out == f"::error::{'x' * 4096}\n"
