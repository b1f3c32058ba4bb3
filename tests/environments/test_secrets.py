import pytest

from support.builds import configure

KEY = "-----BEGIN KEY-----\nc2VjcmV0IGxpbmUgb25l\nc2VjcmV0IGxpbmUgdHdv\n-----END KEY-----\n"
SLOTS = {"ROCM_CI_SECRET_1": "token-4f9a1c", "ROCM_CI_SECRET_2": KEY, "ROCM_CI_SECRET_3": "unmapped-77aa"}
SECRETS = {"secret-1": "TOKEN", "secret-2": {"file": "keys/rbe.key", "env": "KEY_FILE"}}


def assert_nothing_leaked(run):
    written = [path.read_text(errors="replace") for path in run.folder.rglob("*") if path.is_file()]
    for text in (run.stdout, run.stderr, *written):
        assert "token-4f9a1c" not in text and "c2VjcmV0" not in text


def test_secrets_arrive_are_scrubbed_and_are_removed(project):
    check = """
        test "$TOKEN" = token-"4f9a1c" && test "$(stat -c %a "$KEY_FILE")" = 600 && cp keys/rbe.key copy
        test -z "$(env | grep -e ROCM_CI_SECRET -e unmapped)"
    """
    leak = 'echo "$TOKEN"; cat "$KEY_FILE"; cp "$KEY_FILE" "$ROCM_CI_TEST_DIR"; echo "error: $TOKEN"; exit 1'
    configure(project, {"check": check, "leak": leak}, secrets=SECRETS, build='echo "$TOKEN"')
    run = project.cli("run", env=SLOTS)
    assert run.outcomes == {"check": "passed", "leak": "failed"}, run
    assert (project.path / "copy").read_text() == KEY
    assert "***" in run.log("leak")
    assert_nothing_leaked(run)
    assert not (project.path / "keys").exists()


def test_a_failed_build_leaks_and_leaves_nothing(project):
    configure(
        project, {"unit": "true"}, secrets=SECRETS, build='cat "$KEY_FILE"; echo "error: $TOKEN"; false'
    )
    run = project.cli("run", env=SLOTS)
    assert run.code == 3 and "error: ***" in run.red_problems[0]
    assert_nothing_leaked(run)
    assert not (project.path / "keys").exists()


def test_a_fork_has_no_secrets_and_still_runs(project):
    configure(project, {"unit": 'test -z "${TOKEN+set}${KEY_FILE+set}" && test ! -e keys'}, secrets=SECRETS)
    run = project.cli("run", env={"ROCM_CI_SECRET_1": ""})
    assert run.code == 0, run
    assert "No secret was given for TOKEN, keys/rbe.key" in run.stdout


def test_a_file_of_the_projects_is_never_overwritten(project):
    configure(project, {"unit": "true"}, secrets=SECRETS).write({"keys/rbe.key": "mine"})
    run = project.cli("run", env=SLOTS)
    assert run.code == 3 and "keys/rbe.key" in run.red_problems[0]
    assert (project.path / "keys/rbe.key").read_text() == "mine"


@pytest.mark.full
def test_the_secret_file_of_a_killed_container_is_taken_over(project):
    configure(project, {"unit": "true"}, secrets=SECRETS).write({"keys/rbe.key": KEY})
    assert project.cli("run", env=SLOTS).code == 0
    assert not (project.path / "keys/rbe.key").exists()
