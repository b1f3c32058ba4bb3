"""Runs one pytest stage, and leaves what a plain pytest run would have left."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rocm_ci.runner.context import StageContext
from rocm_ci.runner.health import healthy_leases
from rocm_ci.stages.pytest.driver import Driver, OtherWorkerCountError


def run(context: StageContext) -> None:
    stage = context.stage
    # `-n` may hide in addopts, so only a worker can tell. It does so before it loads any conftest.
    free_to_choose = stage.gpus != "all" and not (context.plan.standalone and stage.workers)
    driver = Driver(context, follow_flag=free_to_choose)
    try:
        driver.run()
    except OtherWorkerCountError as flag:
        context.stage = replace(stage, workers=flag.workers, workers_per_card=None)
        context.leases = healthy_leases(context)
        driver = Driver(context, follow_flag=False)
        driver.run()
    if driver.cache:
        _update_last_failed(driver.cache, driver.tally.failed_by_id)


def _update_last_failed(cache: Path, failed_by_id: dict[str, bool]) -> None:
    """So that `pytest --last-failed` works afterwards."""
    path = cache / "v" / "cache" / "lastfailed"
    earlier: Collection[str] = ()
    with suppress(OSError, ValueError, TypeError):
        earlier = list(json.loads(path.read_bytes()))
    failed = [name for name in dict.fromkeys([*earlier, *failed_by_id]) if failed_by_id.get(name, True)]
    if failed or earlier:
        with suppress(OSError):
            path.write_text(json.dumps(dict.fromkeys(failed, True), indent=2), "ascii")
