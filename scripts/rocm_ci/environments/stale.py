"""Deals with what an earlier build, perhaps another mode's, left in the checkout's `build` folders."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from rocm_ci.text import read_log

_SANITIZED = re.compile(r"^CMAKE_(C|CXX)_FLAGS:STRING=.*-fsanitize=address", re.MULTILINE)


def recompile(env: Mapping[str, str], settings: Path) -> dict[str, str]:
    """Variables that stop setuptools from reusing old objects: it compares their dates, not their flags."""
    if env.get("DIST_EXTRA_CONFIG") or not _left("temp.*"):
        return {}
    settings.write_text("[build_ext]\nforce = 1\n")
    return {"DIST_EXTRA_CONFIG": str(settings)}


def cmake_notices(mode: str, sanitized: bool) -> Iterator[str]:
    """CMake reads $CFLAGS only when it first configures a folder."""
    for cache in _left("CMakeCache.txt"):
        with suppress(OSError):
            if bool(_SANITIZED.search(read_log(cache))) != sanitized:
                yield (
                    f"CMake configured {cache.parent} {'without' if sanitized else 'with'} AddressSanitizer "
                    f"and keeps those flags, which are not those of mode {mode}. Remove the folder, or "
                    "build in build/$ROCM_CI_MODE."
                )


def _left(pattern: str) -> list[Path]:
    return [*Path().glob(f"build/{pattern}"), *Path().glob(f"*/build/{pattern}")]
