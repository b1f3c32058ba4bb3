"""Reads a result folder with its known issues applied, as its own reports would show it."""

from pathlib import Path

from rocm_ci.results.completeness import check_completeness
from rocm_ci.results.reader import read_results
from rocm_ci.triage.report import Report, analyse


def judged(folder: Path) -> Report:
    results = read_results(folder)
    check_completeness(results)
    return analyse(results)
