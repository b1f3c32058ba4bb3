"""The command line that runs one test of a stage again."""

from rocm_ci.config.plan import JobPlan, Stage


def reproduce_command(plan: JobPlan, stage: Stage) -> tuple[str, ...]:
    if not plan.standalone:
        return ("rocm-ci", "run", "--mode", plan.mode, "--stage", stage.name, "--test", "{test}")
    gpus = ("--gpus", str(stage.gpus)) if stage.gpus != 1 else ()
    timeout = ("--timeout", f"{stage.timeout:g}") if stage.timeout is not None else ()
    arguments = ("--", *stage.args) if stage.args else ()
    return ("rocm-ci", "test", *gpus, *timeout, "--test", "{test}", *arguments)
