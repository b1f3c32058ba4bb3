"""Reads the name of the GPU kernel that faulted or hung, from what the runtime and its tools printed."""

import ctypes
import functools
import re
from collections.abc import Callable

LAST_LAUNCHED = "rocm-ci: the last kernel launched was "
WAITS_FOR_GPU = re.compile(r"libamdhip64|libhsa-runtime64|\bhip\w+Synchronize")  # In a hung test's stack.
_LONGEST_NAME = 20_000

# Each form has words that are cheap to look for. The most trusted form is first.
_FORMS = (
    ("Kernel Name: ", re.compile(r"Kernel Name: (.+)\n.*VGPU=")),
    ("kernel: ", re.compile(r"\[(?:host: [^,\n]*, )?GPU index: [^\]\n]{0,200}?\bkernel: (.+)\]")),
    ("Disassembly for function ", re.compile(r"Disassembly for function (.+):")),
)
_LAST_LAUNCHED = re.compile(re.escape(LAST_LAUNCHED) + "(.+)")
_BARE_NAME = re.compile(r"Kernel Name: (.+)")
_LAUNCH = re.compile(r"ShaderName : (.+)")
# The runtime had no name, or its next message broke into the name.
_NO_NAME = re.compile(r"\A(?:<?unknown>?|\(null\)|n/a|)\Z|:\d:\w+\.cpp|Callback: Queue", re.IGNORECASE)


def kernel_in(text: str, *, serialised: bool = False) -> str:
    """The kernel that a log blames, demangled, or an empty string.

    The last launch is to blame only if each launch waited for its kernel, which `serialised` says.
    """
    for words, form in _FORMS:
        if words in text and (name := _first_name(form.findall(text))):
            return name
    if LAST_LAUNCHED in text:
        return _first_name(_LAST_LAUNCHED.findall(text)[-1:])
    if "ShaderName : " in text and serialised:
        return _first_name(_LAUNCH.findall(text)[-1:])
    # Without the packet after it, this may be a program's own line, as a benchmark prints for each kernel.
    return _first_name(_BARE_NAME.findall(text)[-1:]) if "HSA_STATUS_ERROR" in text else ""


def line_naming(kernel: str, text: str) -> str:
    """The line of a log that gave this name."""
    words = (LAST_LAUNCHED, *(words for words, _ in _FORMS))
    lines = (line.strip() for line in text.split("\n") if any(one in line for one in words))
    return next((line for line in lines if kernel_in(f"{line}\nVGPU=") == kernel), "")


def comparable(kernel: str) -> str:
    """A name without its spaces, since the runtime's demangler and ours place them differently."""
    return kernel.replace(" ", "")


def _first_name(found: list[str]) -> str:
    names = (name.strip().removesuffix(".kd").removesuffix(" [clone .kd]") for name in found)
    return next((demangled(name[:_LONGEST_NAME]) for name in names if not _NO_NAME.search(name)), "")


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
