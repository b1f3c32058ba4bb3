import time

import pytest

from rocm_ci.github import api as client
from rocm_ci.github.api import Api, ApiError
from support.fake_github import REPOSITORY, Answer

STATUS = {"state": "success", "context": "c"}


def answer_first(github, *answers):
    queue = list(answers)

    def before(method, path):
        if queue:
            raise queue.pop(0)

    github.before = before
    github.add_run(1, "a" * 40)


def test_follows_every_page(github, api):
    github.statuses = [{"sha": "abc", "number": number} for number in range(250)]
    assert len(list(api.pages("commits/abc/statuses"))) == 250
    assert len(github.requests) == 3


def test_a_next_page_on_another_host_gets_no_request(github, api):
    elsewhere = github._storage.url
    answer_first(github, Answer(200, [], {"Link": f'<{elsewhere}/0>; rel="next"'}))
    with pytest.raises(ApiError, match="another host"):
        list(api.pages("pulls"))
    assert github.storage_headers == []


def test_endless_pages_end(github, api, monkeypatch):
    monkeypatch.setattr(client, "MAX_PAGES", 2)
    github.statuses = [{"sha": "abc"}] * 201
    with pytest.raises(ApiError, match="over 2 pages"):
        list(api.pages("commits/abc/statuses"))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([Answer(403, {}, {"retry-after": 7})], [7]),
        ([Answer(429, {}, {"retry-after": 3, "x-ratelimit-remaining": 0, "x-ratelimit-reset": 1})], [3]),
        ([Answer(403, {"message": "You have exceeded a secondary rate limit"})] * 2, [60, 120]),
        ([Answer(429, {})], [60]),
        ([Answer(502, b"<html>"), Answer(500, {}), Answer(503, {})], [1, 2, 4]),
    ],
)
def test_waits_as_github_asks(github, api, waits, answers, expected):
    answer_first(github, *answers)
    assert api.get("actions/runs/1")["id"] == 1
    assert waits == expected


def test_waits_until_the_limit_is_reset(github, api, waits):
    reset = int(time.time()) + 200
    answer_first(github, Answer(403, {}, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": reset}))
    api.get("actions/runs/1")
    assert 100 < waits[0] <= 201


def test_a_long_rate_limit_is_no_missing_permission_and_is_not_sat_out(github, api, waits):
    answer_first(github, Answer(403, {}, {"retry-after": 3000}))
    with pytest.raises(ApiError) as raised:
        api.get("actions/runs/1")
    assert (waits, raised.value.denied) == ([], False)


def test_gives_up_on_a_server_that_stays_down(github, api):
    answer_first(github, *[Answer(500, {})] * 9)
    with pytest.raises(ApiError, match="500"):
        api.get("actions/runs/1")
    assert len(github.requests) == client.TRIES


@pytest.mark.parametrize(("status", "denied"), [(401, True), (403, True), (404, True), (422, False)])
def test_a_refusal_is_not_retried(github, api, status, denied):
    answer_first(github, Answer(status, {"message": "no"}))
    with pytest.raises(ApiError) as raised:
        api.get("actions/runs/1")
    assert (raised.value.denied, len(github.requests)) == (denied, 1)


def test_times_out(github, api, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.05)
    github.before = lambda method, path: time.sleep(1)
    with pytest.raises(ApiError, match=r"did not answer .*Timeout"):
        api.get("actions/runs/1")


def test_a_write_that_may_have_arrived_is_not_doubled(github, api):
    answer_first(github, Answer(502, {}))
    with pytest.raises(ApiError):
        api.write("POST", "issues/1/comments", {"body": "x"}, repeatable=False)
    assert len(github.requests) == 1


def test_spaces_its_writes(github, api, waits, monkeypatch):
    monkeypatch.setattr(client, "WRITE_SPACING", 100)
    api.write("POST", "statuses/abc", STATUS)
    api.write("POST", "statuses/abc", STATUS)
    assert len(waits) == 1 and waits[0] > 50


def test_an_answer_that_is_not_json_is_named(github, api):
    answer_first(github, Answer(200, b"<html>a proxy's page"))
    with pytest.raises(ApiError, match="not JSON"):
        api.get("actions/runs/1")


def test_the_token_does_not_follow_a_redirect(github, api, tmp_path):
    (github.store / "1").mkdir(parents=True)
    (github.store / "1/a.zip").write_bytes(b"content")
    list(api.pages("actions/runs/1/artifacts", "artifacts"))
    api.download("actions/artifacts/0/zip", tmp_path / "got", limit=100)
    assert (tmp_path / "got").read_bytes() == b"content"
    assert [headers.get("Authorization") for headers in github.storage_headers] == [None]


def test_a_netrc_file_does_not_replace_the_token(github, api, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    github.add_run(1, "a" * 40)
    assert api.get("actions/runs/1")["id"] == 1
    with pytest.raises(ApiError, match="Bad credentials"):
        Api(REPOSITORY, "another").get("actions/runs/1")
