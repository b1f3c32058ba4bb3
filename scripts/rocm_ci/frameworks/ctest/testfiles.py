"""Writes the CTestTestfile.cmake of our own folders: one that reads the build, or one of a single test."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocm_ci.frameworks.ctest.entries import Test

# Reading a build may rewrite its files, so calls take turns. Nobody waits twice for a call that hangs.
_TURNS = r"""
macro(_rocm_ci_take_turn)
  file(LOCK "${_rocm_ci_folder}/../turn" TIMEOUT ${_rocm_ci_patience} RESULT_VARIABLE _rocm_ci_locked)
  if(NOT _rocm_ci_locked STREQUAL "0")
    set(_rocm_ci_patience 0)
  endif()
endmacro()
_rocm_ci_take_turn()
"""

# Tests that are discovered at test time are kept in a file of the build, so the first card would list for
# all. This gives each card its own file. Cards take turns at one binary, since they share its other files.
_OWN_DISCOVERY = r"""
macro(include name)
  set(_rocm_ci_text "")
  if(IS_ABSOLUTE "${name}" AND EXISTS "${name}" AND NOT IS_DIRECTORY "${name}")
    file(READ "${name}" _rocm_ci_text)
  endif()
  if(_rocm_ci_text MATCHES "NOT \"([^\"]+_tests[^\"/]*[.]cmake)\" IS_NEWER_THAN")
    set(_rocm_ci_shared "${CMAKE_MATCH_1}")
    string(MD5 _rocm_ci_hash "${_rocm_ci_shared}")
    set(_rocm_ci_own "${_rocm_ci_folder}/${_rocm_ci_hash}.cmake")
    file(LOCK "${_rocm_ci_folder}/../turn" RELEASE)
    if(NOT EXISTS "${_rocm_ci_own}")
      file(LOCK "${_rocm_ci_folder}/../${_rocm_ci_hash}" TIMEOUT 60 RESULT_VARIABLE _rocm_ci_locked)
    endif()
    string(REPLACE "${_rocm_ci_shared}" "${_rocm_ci_own}" _rocm_ci_text "${_rocm_ci_text}")
    cmake_language(EVAL CODE "${_rocm_ci_text}")
    file(LOCK "${_rocm_ci_folder}/../${_rocm_ci_hash}" RELEASE)
    _rocm_ci_take_turn()
  else()
    string(FIND "${_rocm_ci_text}" "${_rocm_ci_shared}" _rocm_ci_at)
    if(_rocm_ci_shared AND _rocm_ci_at GREATER -1)
      string(REPLACE "${_rocm_ci_shared}" "${_rocm_ci_own}" _rocm_ci_text "${_rocm_ci_text}")
      cmake_language(EVAL CODE "${_rocm_ci_text}")
    else()
      _include("${name}" ${ARGN})
    endif()
  endif()
endmacro()
"""

# No version of CTest lists TIMEOUT_AFTER_MATCH, so this notes the calls that set it.
_NOTE_UNLISTED = r"""
function(set_tests_properties)
  if(ARGV MATCHES ";TIMEOUT_AFTER_MATCH;")
    file(APPEND "${_rocm_ci_here}/unlisted" ";${ARGV};")
  endif()
  set(words "")
  math(EXPR last "${ARGC} - 1")
  foreach(at RANGE ${last})
    string(APPEND words " \"\${ARGV${at}}\"")
  endforeach()
  cmake_language(EVAL CODE "_set_tests_properties(${words})")
endfunction()
"""

# These order tests or find GPUs, which is our work, or serve only a dashboard.
_LEFT_OUT = ("DEPENDS", "FIXTURES_", "MEASUREMENT", "ATTACHED_FILES", "GENERATED_RESOURCE", "_")


def quoted(text: object) -> str:
    """An argument that CMake takes literally."""
    bars = "="
    while f"]{bars}" in str(text):
        bars += "="
    return f"[{bars}[\n{text}]{bars}]"


def of_build(build: Path, discovered: Path, patience: int, variables: Mapping[str, str], here: Path) -> str:
    """Reads the build folder. It leaves the file `unlisted` in the folder `here`."""
    own = {"folder": discovered, "patience": patience, "here": here}
    return "\n".join(
        [
            *(f"set(_rocm_ci_{name} {quoted(value)})" for name, value in own.items()),
            'file(WRITE "${_rocm_ci_here}/unlisted" "")',
            *(f"set({quoted(f'ENV{{{name}}}')} {quoted(value)})" for name, value in variables.items()),
            f"{_TURNS}{_OWN_DISCOVERY}{_NOTE_UNLISTED}subdirs({quoted(build)})",
            'file(LOCK "${_rocm_ci_folder}/../turn" RELEASE)\n',
        ]
    )


def noting_variables(file: Path) -> str:
    """Writes CTest's environment to the file."""
    return f"execute_process(COMMAND env -0 OUTPUT_FILE {quoted(file)})\n"


def of_test(test: Test) -> str:
    """Holds this test alone."""
    own = {name: value for name, value in test.properties.items() if not name.startswith(_LEFT_OUT)}
    return f"add_test({' '.join(map(quoted, [test.key[0], *test.command]))})\n{setting(test, own)}"


def setting(test: Test, properties: Mapping[str, Any]) -> str:
    """Sets properties, given as CTest lists them. A list grows by items, as a `[` would hide a `;`."""
    pairs: list[tuple[str, object]] = []
    for name, value in properties.items():
        if name == "RESOURCE_GROUPS":
            groups = [[f"{need['.type']}:{need['slots']}" for need in one["requirements"]] for one in value]
            pairs.append((name, ";".join(map(",".join, groups))))
        elif isinstance(value, list):
            pairs += [(name, str(item).replace(";", r"\;")) for item in value]
        else:
            pairs.append((name, value))
    words = " ".join(quoted(word) for pair in pairs for word in pair)
    return f"set_tests_properties({quoted(test.key[0])} PROPERTIES {words})\n" if pairs else ""
