"""Reads the name of the GPU kernel that faulted or hung, from what the runtime and its tools printed."""

import ctypes
import functools
import re
from collections.abc import Callable

LAST_LAUNCHED = "rocm-ci: the last kernel launched was "
_LONGEST_NAME = 20_000

# Each form has words that are cheap to look for. The most trusted form is first.
_FORMS = (
    ("Kernel Name: ", re.compile(r"Kernel Name: (.+)")),
    ("kernel: ", re.compile(r"\[(?:host: [^,\n]*, )?GPU index: [^\]\n]{0,200}?\bkernel: (.+)\]")),
    ("Disassembly for function ", re.compile(r"Disassembly for function (.+):")),
)
_LAST_LAUNCHED = re.compile(re.escape(LAST_LAUNCHED) + "(.+)")
_LAUNCH = re.compile(r"ShaderName : (.+)")
_SERIALISED = re.compile(r"\bAMD_SERIALIZE_KERNEL=[23]\b")
_NO_NAME = ("unknown", "<unknown>", "(null)", "n/a")


def kernel_in(text: str, *, serialised: bool = False) -> str:
    """The kernel that a log blames, demangled, or an empty string.

    The last launch is to blame only if each launch waited for its kernel. The caller says so with `serialised`, or
    the log does by showing the setting.
    """
    for words, form in _FORMS:
        if words in text and (name := _first_name(form.findall(text))):
            return name
    if LAST_LAUNCHED in text:
        return _first_name(_LAST_LAUNCHED.findall(text)[-1:])
    if "ShaderName : " in text and (serialised or _SERIALISED.search(text)):
        return _first_name(_LAUNCH.findall(text)[-1:])
    return ""


def _first_name(found: list[str]) -> str:
    names = (name.strip().removesuffix(".kd").removesuffix(" [clone .kd]") for name in found)
    return next((demangled(name[:_LONGEST_NAME]) for name in names if name and name.lower() not in _NO_NAME), "")


@functools.lru_cache(maxsize=256)
def demangled(name: str) -> str:
    """A C++ symbol as its source spells it. Any other name is returned as it is."""
    demangle = _demangler() if re.fullmatch(r"_Z[\w.$]+", name, re.ASCII) else None
    address = demangle(name.encode(), None, None, None) if demangle else None
    if not address:
        return name
    try:
        return ctypes.string_at(address).decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(address))


@functools.cache
def _demangler() -> Callable[..., int | None] | None:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return None
    function.restype = ctypes.c_void_p
    return function
