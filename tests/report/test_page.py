"""report.html in Chromium, alone in a folder and with no network."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from rocm_ci.journal.history import History
from rocm_ci.journal.records import Execution, GpuTime
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobId
from rocm_ci.report import page as page_writer
from support.journals import MEMORY_FAULT, Concluded, Ran, rules_of, write_job

ODD = "</script><img src=x onerror=\"document.title='run'\"><!--{digest}"
SUBJECT = {"url": "https://git.example/team/fft", "commit": "c0ffee" * 6, "image": "rocm/dev:6"}


@pytest.fixture(scope="module")
def browser(tool):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a folder's page. The test fails if the page logs an error or asks for anything."""
    tab, complaints = browser.new_page(offline=True), []
    alone = tmp_path / "alone.html"
    tab.on("pageerror", complaints.append)
    tab.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    tab.on("request", lambda request: request.url == alone.as_uri() or complaints.append(request.url))

    def open_page(folder, **options):
        shutil.copy(Concluded(folder, **options).folder / "report.html", alone)
        tab.goto(alone.as_uri())
        return tab

    yield open_page
    tab.close()
    assert complaints == []


@pytest.fixture
def tab(show, tmp_path):
    start = time.time()

    def on(gpu, at, seconds):
        return {"devices": (str(gpu),), "started": start + at, "seconds": seconds}

    for mode in ("py3.12", "asan"):
        tests = [
            Ran("t.py::test_crash", "crashed", MEMORY_FAULT, attempt=on(0, 20, 5)),
            Ran("t.py::test_hang", "timeout", "stuck in wait", attempt=on(1, 0, 100)),
            Ran("t.py::test_shaky", "failed passed", "KeyError: first try", attempt=on(0, 30, 1)),
            *(Ran(f"t.py::test_fine[{n}]", attempt=on(0, n / 3, 1 / 3)) for n in range(60)),
        ]
        write_job(tmp_path / "out", tests, mode, started=start, gpus=("0", "1", "2"), **SUBJECT)
    return show(tmp_path / "out")


def rows(tab):
    return tab.locator("#rows > details")


def test_the_first_screen_has_the_verdict_and_the_causes_with_evidence(tab):
    expect(tab.locator("h1")).to_have_text("Red: 4 failures")
    expect(tab.locator("#totals")).to_have_text("In all: 2 crashed, 2 timed out, 120 passed, 2 flaky.")
    expect(tab.locator("#subject > *")).to_contain_text(["team/fft", "c0ffee", "rocm/dev:6", "UTC"])
    for evidence in (MEMORY_FAULT, "stuck in wait"):
        expect(tab.locator("#causes").get_by_text(evidence)).to_be_in_viewport()


def test_search_and_filters_narrow_the_list(tab):
    expect(rows(tab)).to_have_count(50)
    tab.click("#rows .more")
    expect(rows(tab)).to_have_count(100)
    tab.fill("#search", "FINE 59]")
    expect(tab.locator("#shown")).to_have_text("2 of 126 tests")
    tab.fill("#search", "memory fault")
    tab.select_option("#mode", label="asan")
    expect(rows(tab)).to_contain_text(["test_crash"])
    tab.locator("#matrix").get_by_text("1 flaky").first.click()
    expect(tab.locator("#shown")).to_have_text("1 of 126 tests")
    tab.select_option("#outcome", "red")
    expect(rows(tab)).to_contain_text(["test_crash", "test_hang"])


def test_the_keyboard_reaches_each_attempts_log(tab):
    tab.keyboard.press("/")
    tab.keyboard.type("shaky")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        tab.keyboard.press(key)
    opened = tab.locator("#rows > details[open]")
    expect(opened.locator("summary")).to_contain_text("asan")
    expect(opened.locator("h3")).to_contain_text(["Attempt 1: failed", "Attempt 2: passed"])
    expect(opened.locator("pre")).to_have_text("KeyError: first try")


def test_the_timeline_shows_idle_time_crashes_and_hangs(tab):
    lanes = tab.locator("#timeline details[open] .lane:has(canvas)")
    expect(lanes.locator("> .muted")).to_have_text(["1 crash", "1 hang", "unused"])
    track, crash, hang = (
        tab.locator(part).first.bounding_box() for part in (".track", ".track .crashed", ".track .timeout")
    )
    assert (crash["x"] - track["x"]) / track["width"] == pytest.approx(0.2, abs=0.01)
    assert hang["width"] == pytest.approx(track["width"], abs=2)
    inked = "(canvas) => [100, 1500].map((x) => canvas.getContext('2d').getImageData(x, 0, 1, 1).data[3] > 0)"
    assert tab.locator("canvas").first.evaluate(inked) == [True, False]
    tab.locator(".track .timeout").press("Enter")
    expect(tab.locator("#rows pre")).to_have_text("stuck in wait")


def test_filters_and_the_open_test_survive_a_reload_and_back(tab):
    tab.select_option("#outcome", "red")
    rows(tab).last.locator("summary").click()
    tab.reload()
    expect(tab.locator("#rows > details[open] summary")).to_contain_text("test_hang")
    tab.locator(".track .crashed").press("ArrowRight")
    tab.keyboard.press("Enter")
    expect(tab.locator("#rows > details[open] summary")).to_contain_text("test_shaky")
    tab.go_back()
    expect(rows(tab)).to_have_count(4)


def test_new_failures_are_counted_tagged_and_have_a_command_to_copy(show, tmp_path):
    write_job(tmp_path / "old", [Ran("old", "failed"), Ran("new"), Ran("gone")])
    stage = {"unit": {"reproduce": ("rocm-ci", "test", "--test", "{test}")}}
    write_job(tmp_path / "out", [Ran("old", "failed"), Ran("new", "failed")], stage=stage)
    tab = show(tmp_path / "out", baseline=tmp_path / "old")
    expect(tab.locator("#changes button")).to_have_text(["1 new failure", "0 fixed", "1 test gone"])
    tab.get_by_text("1 test gone").click()
    expect(tab.locator("#notes li:visible")).to_have_text("gone")
    tab.locator("#changes button").first.click()
    expect(rows(tab)).to_have_count(1)
    rows(tab).locator(".tag").click()
    expect(rows(tab).locator(".command pre")).to_have_text("rocm-ci test --test new")
    rows(tab).get_by_text("Copy").click()
    expect(rows(tab).get_by_text("Copied")).to_be_visible()


def failed_build(folder, **facts):
    folder.mkdir()
    journal = Journal(
        folder, Execution(JobId("unit-tests", "py3.12", ("unit",)), new_token("py3.12"), **facts)
    )
    journal.problem("build", "The build failed (exit 2)", "unsound")
    journal.end()
    return folder


def test_a_failed_build_is_in_the_headline_and_has_no_tests(show, tmp_path):
    tab = show(failed_build(tmp_path / "out"))
    expect(tab.locator("h1")).to_have_text("Unsound: the build failed")
    expect(tab.locator("#matrix td")).to_have_text("did not run")
    expect(tab.locator("h2:visible")).to_have_text(["Problems"])
    expect(rows(tab)).to_have_count(0)


def test_the_slowest_tests_are_listed_slowest_first(tab):
    assert tab.locator("#slowest .time").all_inner_texts()[:6:2] == ["100.0 s", "5.0 s", "2.0 s"]


def test_dark_mode_follows_the_system(tab):
    def brightness(scheme):
        tab.emulate_media(color_scheme=scheme)
        return tab.evaluate(
            "['color', 'backgroundColor'].map((name) => +getComputedStyle(document.body)[name].match(/\\d+/))"
        )

    (dark_ink, light_page), (light_ink, dark_page) = brightness("light"), brightness("dark")
    assert max(dark_ink, dark_page) < 50 and min(light_ink, light_page) > 200


def test_ids_messages_and_logs_stay_text(show, tmp_path):
    rules = rules_of(tmp_path, "- {name: k, test: known, issue: 'javascript:alert(1)'}")
    tests = [Ran(ODD, "crashed", ODD, attempt={"message": ODD}), Ran("known", "failed", "x")]
    tab = show(
        write_job(
            tmp_path / "out",
            {ODD: tests},
            ODD,
            rules=rules,
            during=lambda log: log.problem("other", ODD, "red", ODD),
        )
    )
    tab.evaluate("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
    expect(rows(tab).first.locator("pre")).to_have_text(ODD)
    expect(rows(tab).first.locator("code")).to_have_text(ODD)
    expect(tab.locator("#causes")).to_contain_text("javascript:alert(1)")
    assert tab.locator("img, a[href^=javascript]").count() == 0


def test_logs_past_the_budget_are_cut_or_linked_and_say_so(show, tmp_path, monkeypatch):
    monkeypatch.setattr(page_writer, "LOGS_BUDGET", 2000)
    tab = show(write_job(tmp_path / "out", [Ran(f"t{n}", "failed", "word " * 2000) for n in range(5)]))
    for row in (rows(tab).first, rows(tab).last):
        row.locator("summary").click()
    expect(rows(tab).first).to_contain_text("rocm-ci cut about")
    expect(rows(tab).last).to_contain_text("It is in the results folder: logs/")


def test_a_run_with_no_tests_still_has_a_page(show, tmp_path):
    expect(show(write_job(tmp_path / "out", [])).locator("#problems")).to_contain_text("Nothing ran")


def test_a_history_gives_trends_a_rule_to_paste_and_since_when(show, tmp_path):
    history = History()
    for night, outcome in enumerate(["passed", "passed", "failed"]):
        shaky = Ran(ODD, "failed passed", attempt={"message": f"KeyError: {ODD}"})
        tests = [Ran("t.py::broken", outcome, "OSError: no"), shaky]
        folder = write_job(tmp_path / str(night), tests, **{**SUBJECT, "commit": str(night) * 40})
        tab = show(folder, history=history)
        expect(tab.locator("#trends")).to_be_visible(visible=bool(night))
        history = History.load(folder)
    compare = tab.get_by_role("link", name="Compare them")
    expect(compare).to_have_attribute("href", f"{SUBJECT['url']}/compare/{'1' * 40}...{'2' * 40}")
    expect(tab.locator("#causes .command", has_text=f"--good {'1' * 40}")).to_contain_text("Copy")
    tab.get_by_text("Each run (3)").click()
    expect(tab.locator("#trends td:nth-of-type(2)")).to_have_text(["1", "0", "0"])
    tab.locator("#trends summary", has_text=f"3 of 3 runs{ODD}").locator("b").click()
    rules = rules_of(tmp_path, tab.locator("#trends pre").inner_text())
    assert (rules[0].action, rules[0].when["all"][0]) == ("tolerate", {"test": [ODD]})
    failed = Ran(ODD, "failed", attempt={"message": f"KeyError: {ODD}"})
    assert Concluded(write_job(tmp_path / "next", [failed], rules=rules)).code == 0
    assert rules[0].expires == time.strftime("%Y-%m-%d", time.gmtime(time.time() + 30 * 86400))


def after(folders):
    """The history of these runs."""
    history = History()
    for folder in folders:
        history = History.load(Concluded(folder, history=history).folder)
    return history


def test_the_compared_commit_is_named_and_only_failures_failed_before(show, tmp_path):
    old = write_job(tmp_path / "old", [Ran("old", "failed"), Ran("new"), Ran("fine")], commit="a" * 40)
    tests = [Ran("old", "failed"), Ran("new", "failed"), Ran("fine")]
    tab = show(write_job(tmp_path / "out", tests, commit="b" * 40), history=after([old]))
    expect(tab.locator("#changes")).to_contain_text("Compared with commit aaaaaaa.")
    tab.select_option("#change", label="Failed before too")
    expect(rows(tab).locator("code")).to_have_text(["old"])


def test_on_a_phone_the_bar_leaves_the_heading_free(tab):
    tab.set_viewport_size({"width": 320, "height": 600})
    tab.click("nav >> text=Timeline")
    bar, heading = (tab.locator(part).bounding_box() for part in ("header", "#timeline h2"))
    assert bar["y"] + bar["height"] <= heading["y"] < 100
    assert tab.evaluate("document.documentElement.scrollWidth") == 320


def test_backticks_mark_code_unless_a_test_wrote_them(show, tmp_path):
    tests = [Ran("t", "failed passed", attempt={"message": "no `key` here"})]
    tab = show(write_job(tmp_path / "out", tests, during=lambda log: log.problem("setup", "Mend `setup`")))
    expect(tab.locator("h1 code, #problems code")).to_have_text(["setup", "setup"])
    rows(tab).locator("summary").click()
    expect(rows(tab)).to_contain_text("At first: no `key` here")


def test_reload_and_back_keep_the_place_in_a_long_list(tab):
    tab.click("#rows .more")
    for rank in (3, 70, 80):
        rows(tab).nth(rank).locator("summary").click()
    opened = tab.locator("#rows > details[open] summary")
    names, place = opened.all_text_contents(), tab.evaluate("scrollY")

    def is_as_before():
        expect(rows(tab)).to_have_count(100)
        expect(opened).to_have_text(names)
        expect(opened.last).to_be_in_viewport()
        assert tab.evaluate("scrollY") == pytest.approx(place, abs=2)

    tab.reload()
    is_as_before()
    tab.locator(".track .crashed").dispatch_event("click")
    expect(rows(tab)).to_have_count(2)
    tab.go_back()
    is_as_before()


def test_a_link_names_its_cause_and_test_so_it_holds_after_a_rerun(show, tmp_path):
    def run(name, *kinds):
        tests = [Ran(f"t.py::{kind}", "failed", f"E   {kind}Error: no") for kind in kinds]
        return show(write_job(tmp_path / name, tests))

    tab = run("first", "Key", "OS", "Value")
    tab.locator("#causes summary:not(:has-text('causes'))", has_text="OSError").click()
    tab.get_by_text("Show its test").click()
    rows(tab).locator("summary").click()
    link = tab.url
    run("second", "OS", "Value").goto(link)
    expect(tab.locator("#causes [open][data-name^=cause] > summary")).to_contain_text("OSError")
    expect(tab.locator("#rows > details[open] code")).to_have_text("t.py::OS")
    expect(rows(tab)).to_have_count(1)
    run("third", "Key", "Value").goto(link)
    expect(tab.locator("#cause :checked")).to_contain_text("Not in this run")
    expect(rows(tab)).to_have_count(0)


def test_the_timeline_hides_no_crash_and_names_long_tests(show, tmp_path):
    start = time.time()
    tests = [
        Ran(name, outcome, attempt={"devices": ("0",), "started": start + at, "seconds": seconds})
        for name, outcome, at, seconds in [
            ("t.py::short", "failed", 1, 0.01),
            ("t.py::crash", "crashed", 1.01, 0.01),
            ("t.py::long", "passed", 2, 100),
        ]
    ]
    tab = show(write_job(tmp_path / "out", tests, started=start, gpus=("0",)))
    for mark, height, name in [("crashed", 9, "crash"), ("failed", 16, "short"), ("busy", 9, "long")]:
        tab.click(f".track .{mark}", position={"x": 2, "y": height}, timeout=5000)
        expect(tab.locator("#rows > details[open] code")).to_have_text(f"t.py::{name}")
    expect(tab.locator(".track .busy")).to_have_text("long")


def test_the_timelines_figures_are_those_of_the_gpu_time(show, tmp_path):
    hang = Ran("t", "timeout", attempt={"devices": ("0",), "started": time.time() + 1, "seconds": 30})
    for mode in ("one", "two"):
        used = GpuTime({"hangs": 15, "idle": 5})
        write_job(
            tmp_path / "out", [hang], mode, arch="gfx942", during=lambda log, used=used: log.write(used)
        )
    figures = show(tmp_path / "out").locator("#timeline").get_by_text("%")
    expect(figures).to_contain_text(["hangs 30 s (75%)", "hangs 15 s (75%)"])
    expect(figures).to_have_count(2)


def test_the_trends_have_dates_and_values_and_mark_runs_that_stopped(show, tmp_path):
    def on(day):
        return {"started": 1767225600 + (day - 1) * 86400, "commit": str(day) * 40}

    def cancel(log):
        log.problem("cancelled", "The run was cancelled", "unsound")

    earlier = [
        write_job(tmp_path / "1", [Ran("a", "failed"), Ran("b", "failed")], **on(1)),
        failed_build(tmp_path / "2", **on(2)),
        write_job(tmp_path / "3", [Ran(f"t{n}", "") for n in range(9)], during=cancel, **on(3)),
    ]
    tab = show(write_job(tmp_path / "4", [Ran("a", "failed"), Ran("b")], **on(4)), history=after(earlier))
    chart = tab.locator(".bars").first
    expect(chart.locator(".value")).to_have_text(["2", "build failed", "cancelled", "1"])
    expect(chart.locator("time")).to_have_text(["1 Jan", "2 Jan", "3 Jan", "4 Jan"])
    assert [bar.bounding_box()["height"] for bar in chart.locator("i").all()] == [40, 20]


def test_only_tests_that_are_flaky_now_are_listed_each_with_a_link(show, tmp_path):
    stories = {"shaky": "kpkpp", "deleted": "kkk", "broken": "kpfff"}
    ways = {"p": "passed", "k": "failed passed", "f": "failed"}
    *earlier, last = (
        write_job(
            tmp_path / str(night),
            [Ran(name, ways[story[night]]) for name, story in stories.items() if story[night:]],
            commit=str(night) * 40,
        )
        for night in range(5)
    )
    tab = show(last, history=after(earlier))
    expect(tab.locator("#trends summary:has(a)")).to_contain_text(["2 of 5 runsshaky"])
    tab.locator("#trends a").click()
    expect(tab.locator("#rows > details[open] code")).to_have_text("shaky")
    expect(rows(tab)).to_be_in_viewport()
