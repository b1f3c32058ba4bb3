"""Hands a failure's exceptions to the supervisor as data, so that no style of traceback changes its cause."""

import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_tb

import pytest

from .messages import Thrown

_MOST_EXCEPTIONS = 8
_MOST_FRAMES = 12
_MESSAGE_LIMIT = 4000
_OF_EMPTINESS = re.compile(r"assert (?:not (\w+)\b|(\w+) == (?:\[\]|\{\}|\(\)|set\(\)))")
_DIGITS = str.maketrans("", "", "0123456789.")


def exceptions_of(
    info: pytest.ExceptionInfo[BaseException], item: pytest.Item
) -> tuple[str, tuple[Thrown, ...]]:
    """The message that pytest will report, and the exceptions, innermost first.

    A failure that is too large to be sent whole gives none, and is then read from its traceback.
    """
    with suppress(Exception):  # A test's own exception may fail to print.
        name = getattr(item, "originalname", item.name)
        chain = tuple(_thrown(error, name) for error in _innermost_first(info.value, set()))
        if len(chain) <= _MOST_EXCEPTIONS and all(len(one.message) <= _MESSAGE_LIMIT for one in chain):
            return info.exconly(tryshort=True)[:_MESSAGE_LIMIT], chain
    return "", ()


def _innermost_first(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen or len(seen) > _MOST_EXCEPTIONS:
        return
    seen.add(id(error))
    behind = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    members = getattr(error, "exceptions", ()) if "ExceptionGroup" in str(type(error).__mro__) else ()
    for inner in (behind, *members):
        yield from _innermost_first(inner, seen)
    yield error


def _thrown(error: BaseException, test_function: str) -> Thrown:
    walked = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    # The first frames are pytest's own, and those up to the test are its decorators'.
    outside = (at for at, (code, _) in enumerate(walked) if not _is_pytests(code.co_filename))
    at_test = (at for at, (code, _) in enumerate(walked) if code.co_name == test_function)
    walked = walked[next(at_test, next(outside, 0)) :]
    frames = tuple((code.co_name, code.co_filename) for code, _ in reversed(walked[-_MOST_FRAMES:]))
    statement: list[str] = []
    if walked:
        code, line = walked[0]
        source = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : line]
        lines = [text.strip()[:300] for text in source]
        statement = [text for text in lines if text.translate(_DIGITS) == lines[-1].translate(_DIGITS)][-20:]
    message = "\n".join([str(error), *map(str, getattr(error, "__notes__", ()))])
    return Thrown(type(error).__name__, message, frames, tuple(statement), _items(error, statement))


def _items(error: BaseException, statement: list[str]) -> int:
    """The size of what an assertion expected to be empty, as in `assert not wrong_shapes`."""
    found = _OF_EMPTINESS.match(statement[-1]) if statement and isinstance(error, AssertionError) else None
    values = (
        [frame.f_locals.get(found[1] or found[2]) for frame, _ in walk_tb(error.__traceback__)]
        if found
        else []
    )
    return len(values[-1]) if values and isinstance(values[-1], list | tuple | set | dict) else 0


def _is_pytests(path: str) -> bool:
    return any(part in path for part in ("/_pytest/", "/pluggy/", "/unittest/", "/rocm_ci/"))
