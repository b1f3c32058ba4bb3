"""What a world's test files import, to do under pytest what the world says."""

import pytest
from in_program import TESTS, ask, reason_of, suffer

_leaking = []


def listing(file):
    event, names = ask("listing", file)
    for failure in event.failures:
        suffer(failure)
    return names


@pytest.fixture(scope="module")
def pool():
    yield
    suffer(ask("tear_down", _leaking[-1]).failures[0])


@pytest.fixture
def act(request, subtests):
    name, in_teardown = request.node.nodeid, []
    if TESTS[name].kind == "leak":
        _leaking.append(name)
        request.getfixturevalue("pool")
    if TESTS[name].kind == "set-up error":
        suffer(ask("run", name).failures[0])

    def run():
        event = ask("run", name)
        if event.what == "skipped":
            pytest.skip(reason_of(event))
        if event.what == "xfailed":
            pytest.xfail(reason_of(event))
        in_teardown.extend(one for one in event.failures if one.outcome == "error")
        in_call = [one for one in event.failures if one not in in_teardown]
        for failure in in_call:
            if in_call[1:] and failure.outcome == "failed":
                with subtests.test():
                    suffer(failure)
            else:
                suffer(failure)

    yield run
    for failure in in_teardown:
        suffer(failure)
