"""Takes over the flags and marks of xdist, timeout, rerunfailures and junitxml, and keeps those idle."""

import os
import platform
import re
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple

import pytest

from ....terms import MULTI_GPU_MARK
from .channel import Channel
from .messages import Configured, Note, Spec, WantsWorkers

WANTS_XDIST = pytest.StashKey[bool]()  # Whether plain pytest would have started xdist's workers.
_XDIST_FLAG = re.compile(
    r"(-n)(\d+|auto|logical)?|(--(?:numprocesses|dist|maxprocesses|max-worker-restart|maxschedchunk))(?:=(.*))?"
)
_XDIST_VALUE = re.compile(r"\d+|auto|logical|no|each|load|loadscope|loadfile|loadgroup|worksteal")
# By the module of the plugin that has them. Where it is not installed, we accept them in its place.
_OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "pytest_timeout": {"--timeout": {"type": float}, "--timeout-method": {}},
    "pytest_rerunfailures": {
        "--reruns": {"type": int},
        "--reruns-delay": {"type": float},
        "--only-rerun": {"action": "append"},
        "--rerun-except": {"action": "append"},
        "--fail-on-flaky": {"action": "store_true"},
    },
}
# Every other option and ini key of these plugins is named in a note when it is set.
HONOURED_OPTIONS = (
    *("numprocesses", "maxprocesses", "dist", "distload", "timeout", "reruns", "reruns_delay"),
    *("reruns_delay_backoff_factor", "only_rerun", "rerun_except", "fail_on_flaky"),
)
HONOURED_KEYS = (
    "timeout",
    "timeout_func_only",
    "reruns",
    "reruns_delay",
    "reruns_delay_backoff_factor",
    "only_rerun",
    "rerun_except",
)
_THEIR_GROUPS = ("xdist", "timeout", "rerunfailures")
_THEIR_KEYS = re.compile(r"timeout_|session_timeout|rerun|rsync|looponfail")
_MARKS = (
    f"{MULTI_GPU_MARK}: the test needs more than one GPU",
    "timeout(seconds): the test's time limit",
    "flaky(reruns): how often a failure of the test is run again",
    "xdist_group(name): tests that run in one process",
)


class ReplacedPlugins:
    def __init__(self, channel: Channel, spec: Spec) -> None:
        self._channel = channel
        self._spec = spec
        self._ours: set[str] = set()  # A project's own --timeout is none of our business.

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, None, None]:
        early = early_config.known_args_namespace
        values = {value for flag, value in zip(args, args[1:], strict=False) if _takes_value(flag)}  # noqa: RUF007
        # Where a flag was unknown to pytest so far, it took the value for a path.
        early.file_or_dir = [
            path for path in early.file_or_dir if path not in values or os.path.lexists(path)
        ]
        self._xdist = _take_xdist_flags(args)
        early.numprocesses, early.dist = None, "no"
        if (usual := self._spec.workers) and (asked := _workers_asked(self._xdist, usual)) != usual:
            self._channel.send(WantsWorkers(asked))
            self._channel.receive()  # The supervisor starts over, before any conftest has run.
        yield
        self._add_missing_options(early_config, parser)

    def _add_missing_options(self, config: pytest.Config, parser: pytest.Parser) -> None:
        groups = [*parser._groups, parser._anonymous]
        known = {name for group in groups for option in group.options for name in option.names()}
        for module, options in _OPTIONS.items():
            installed = _plugin(config, module) is not None
            for flag, settings in options.items():
                if flag not in known:
                    parser.addoption(flag, help="honoured by rocm-ci", **settings)
                if installed or flag not in known:
                    self._ours.add(flag)
        for name in (*HONOURED_KEYS, "timeout_method"):
            if name not in parser._inidict:
                kind: Any = "bool" if name == "timeout_func_only" else None
                parser.addini(name, "honoured by rocm-ci", kind)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        for module in _OPTIONS:
            if plugin := _plugin(config, module):
                config.pluginmanager.unregister(plugin)
        for mark in _MARKS:
            config.addinivalue_line("markers", mark)
        option = config.option
        asked = self._xdist.get("-n") or getattr(option, "numprocesses", None)
        config.stash[WANTS_XDIST] = asked not in (None, 0, "0")
        junit = getattr(option, "xmlpath", None)
        configured = Configured(
            dist=self._xdist.get("--dist") or getattr(option, "dist", None),
            maxfail=option.maxfail or 0,
            junit=str(junit) if junit else None,
            uncaptured=getattr(option, "capture", "no") in ("no", "tee-sys"),
            collect_only=bool(option.collectonly),
            fail_on_flaky="--fail-on-flaky" in self._ours and option.fail_on_flaky,
            timeout_source="PYTEST_TIMEOUT" if os.environ.get("PYTEST_TIMEOUT") else "pytest's ini file",
            timeout=self._setting(config, "timeout", float, os.environ.get("PYTEST_TIMEOUT")),
            reruns=self._setting(config, "reruns", int, None),
        )
        self._channel.send(configured)
        for name in self._idle_settings(config):
            self._channel.send(Note(f"{name} has no effect under rocm-ci."))
        option.maxfail, option.xmlpath = 0, None
        if _plugin(config, "xdist.plugin"):  # Its flags may also come as `-vn4`, or in an argument file.
            option.numprocesses, option.dist, option.distload, option.tx = None, "no", False, []
            option.looponfail = False
        option.showcapture = "no"  # The supervisor has it already, and it may be huge.
        yield

    def _idle_settings(self, config: pytest.Config) -> list[str]:
        parser = config._parser
        theirs = [
            option for group in parser._groups if group.name in _THEIR_GROUPS for option in group.options
        ]
        theirs += [option for option in parser._anonymous.options if option.names()[0] in self._ours]
        defaults = parser.parse_known_args([])
        idle = {
            option.dest: option.names()[-1]
            for option in theirs
            if option.dest not in HONOURED_OPTIONS
            and getattr(config.option, option.dest) != getattr(defaults, option.dest)
        }
        taken = [flag for flag in self._xdist if flag not in ("-n", "--dist", "--maxprocesses")]
        keys = getattr(config, "_inicfg", None) or config.inicfg
        return [
            *idle.values(),
            *taken,
            *(["--dist each"] if self._xdist.get("--dist") == "each" else []),
            *(f"The ini key {key}" for key in keys if _THEIR_KEYS.match(key) and key not in HONOURED_KEYS),
        ]

    def _setting(self, config: pytest.Config, name: str, kind: type, variable: str | None) -> tuple[Any, Any]:
        """The flag's value, and the ini file's."""
        if f"--{name}" not in self._ours:
            return None, None
        default = variable or config.getini(name)
        try:
            return getattr(config.option, name, None), None if default in ("", None, []) else kind(default)
        except (TypeError, ValueError):
            raise pytest.UsageError(f"the setting `{name}` takes a number, not {default!r}") from None


def _plugin(config: pytest.Config, module: str) -> object | None:
    plugins = config.pluginmanager.get_plugins()
    return next((plugin for plugin in plugins if getattr(plugin, "__name__", None) == module), None)


def _takes_value(flag: str) -> bool:
    known = next((flags[flag] for flags in _OPTIONS.values() if flag in flags), None)
    return flag in ("-n", "--numprocesses", "--dist") or (
        known is not None and known.get("action") != "store_true"
    )


def _take_xdist_flags(args: list[str]) -> dict[str, str]:
    """Takes xdist's flags out of `args`, so that xdist never starts workers of its own."""
    taken = {}
    at = 0
    while at < len(args) and args[at] != "--":
        found = _XDIST_FLAG.fullmatch(args[at])
        attached = (found[2] or found[4]) if found else None
        value = attached or "".join(args[at + 1 : at + 2])
        if found and _XDIST_VALUE.fullmatch(value):
            taken["-n" if found[1] or found[3] == "--numprocesses" else found[3]] = value
            del args[at : at + (1 if attached else 2)]
        else:
            at += 1
    return taken


def _workers_asked(flags: dict[str, str], usual: int) -> int:
    asked, most = flags.get("-n", ""), flags.get("--maxprocesses", "")
    workers = int(asked) if asked.isdigit() else usual
    return max(min(workers, int(most)) if most.isdigit() else workers, 1)


def reruns_of(item: pytest.Item, mark: pytest.Mark) -> int | None:
    if item.config.pluginmanager.has_plugin("flaky"):
        return None  # That plugin has a mark of the same name, and runs its tests again by itself.
    condition = mark.kwargs.get("condition", True)
    if isinstance(condition, str):  # As for `skipif`.
        names = {"os": os, "sys": sys, "platform": platform, "config": item.config}
        condition = eval(condition, names | getattr(getattr(item, "obj", None), "__globals__", {}))
    return int(mark.kwargs.get("reruns", mark.args[0] if mark.args else 1)) if condition else 0


def _rerun_setting(item: pytest.Item, name: str) -> Any:
    """From the test's mark, a flag or the ini file, in that order."""
    mark = item.get_closest_marker("flaky")
    return (
        (mark and mark.kwargs.get(name))
        or getattr(item.config.option, name, None)
        or item.config.getini(name)
    )


def rerun_delay(item: pytest.Item, attempt: int) -> float:
    factor = float(_rerun_setting(item, "reruns_delay_backoff_factor") or 1)
    return float(_rerun_setting(item, "reruns_delay") or 0) * factor ** (attempt - 2)


def limits_call_only(item: pytest.Item, default: bool) -> bool:
    mark = item.get_closest_marker("timeout")
    return bool(mark.kwargs.get("func_only", default)) if mark else default


class Raised(NamedTuple):
    """What a rerun's filters need of an exception. To keep that itself would keep its frames alive."""

    kind: type
    text: str
    is_context: bool  # It was only being handled when the next one was raised.


def raised_by(item: pytest.Item, error: BaseException | None) -> list[Raised]:
    """An exception and those behind it, if the test's reruns have a filter."""
    chain: dict[int, Raised] = {}
    is_context = False
    if _rerun_setting(item, "only_rerun") or _rerun_setting(item, "rerun_except"):
        while error is not None and id(error) not in chain:
            text = type(error).__name__
            with suppress(Exception):
                text += f": {error}"
            chain[id(error)] = Raised(type(error), text, is_context)
            is_context |= error.__cause__ is None
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return list(chain.values())


def may_rerun(item: pytest.Item, message: str, raised: list[Raised]) -> bool:
    def matches(name: str, errors: list[Raised]) -> bool | None:
        patterns = _rerun_setting(item, name)
        if not patterns:
            return None
        # pytest leaves the type out of a rewritten assertion's message.
        texts = [f"AssertionError: {message}" if message.startswith("assert ") else message]
        texts += [one.text for one in errors]
        return any(
            any(issubclass(one.kind, pattern) for one in errors)
            if isinstance(pattern, type)
            else any(re.search(pattern, text) for text in texts)
            for pattern in (patterns if isinstance(patterns, list | tuple | set) else [patterns])
        )

    causes = [one for one in raised if not one.is_context]
    return matches("only_rerun", raised) is not False and not matches("rerun_except", causes)
