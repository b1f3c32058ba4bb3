"""What docs/green.md promises, judged from the tests' own ledger. It shares no code with rocm_ci."""

import json
from fnmatch import fnmatch

DEATHS = {"crashed", "timeout"}


def covers(rule, name, fault):
    """A fault is [outcome, message, printed text]. A file's fault needs a rule that names the file."""
    outcome, message, printed = fault
    whole = (name, name.partition("[")[0], name.partition("::")[0])
    return (
        (any(fnmatch(part, rule["test"]) for part in whole) if "test" in rule else "::" in name)
        and rule.get("outcome", outcome) == outcome
        and rule.get("message", "") in message
        and rule.get("log", "") in message + printed
    )


class Oracle:
    def __init__(self, ledger, rules):
        self.entries = [json.loads(line) for line in ledger.read_text().splitlines()]
        self.rules = rules

    def attempts(self, name):
        """A skip on the sick card says nothing."""
        return [each for each in self.entries if each["id"] == name and each["what"] != "blind"]

    def objections(self, planned):
        """Why the run is not green; empty if it is."""
        return {name: why for name in planned if (why := self.objection(name))}

    def objection(self, name):
        attempts = self.attempts(name)
        if not attempts:
            return "never ran"
        last = attempts[-1]
        if last["what"] == "leak":
            return None if self.leak_is_unknowable(last) else "leaked"
        if not last["faults"]:
            return None
        faults = [fault for attempt in attempts for fault in attempt["faults"]]
        return [fault for fault in faults if not any(covers(rule, name, fault) for rule in self.rules)]

    def leak_is_unknowable(self, attempt):
        """Green does not speak for the fixtures of a worker that crashed or hung."""
        same_process = (each for each in self.entries if each["pid"] == attempt["pid"])
        died = any(fault[0] in DEATHS for each in same_process for fault in each["faults"])
        return died and not self.attempts("leak found")
