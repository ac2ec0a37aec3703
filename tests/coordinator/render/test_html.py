"""report.html, as Chromium shows it."""

import copy
import re
import time

import pytest

from hangwatch_coordinator.incidents.store import read_document
from hangwatch_coordinator.render.html import incident_html
from support import simulated_incidents
from support.browser import Browser
from support.paths import DATA

HOSTILE = '"><script>window.ran=1</script><img src=picture.png>{{ 7*7 }}'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")
    document = simulated_incidents.deadlock(state_dir, 4, culprit=2)
    return document, state_dir / "incidents" / document["id"] / "report.html"


@pytest.fixture
def document(saved):
    return copy.deepcopy(saved[0])


@pytest.fixture
def show(browser, tmp_path):
    def show(document, **options):
        path = tmp_path / "report.html"
        path.write_text(incident_html(document))
        browser.open(path.as_uri(), **options)
        assert browser.each("footer"), "it fell back to plain text"

    return show


def grown(document, world_size, culprit):
    """The same hang in a larger job."""
    blamed, others = document["groups"]
    blamed["ranks"], others["ranks"] = [culprit], [n for n in range(world_size) if n != culprit]
    firsts = range(0, world_size, 8)
    nodes = [{"name": f"gpu-{n // 8:05}", "ranks": list(range(n, n + 8))} for n in firsts]
    return document | {"world_size": world_size, "nodes": nodes}


def test_the_saved_report_gives_the_verdict_and_fetches_nothing(browser, saved):
    document, path = saved
    browser.open(path.as_uri())
    assert browser.each("h1") == ["DEADLOCK train.py (4 ranks)"]
    assert browser.each(".summary") == [document["summary"]]
    assert browser.each("dt") == ["Seen", "Likely", "Fault", "Next"]
    assert browser.requests == [path.as_uri()]
    assert browser.complaints == []


def test_the_map_colours_ranks_by_group(browser, show, document):
    show(document)
    first, second, culprit, last = browser.each(".rank", "getComputedStyle(e).backgroundColor")
    assert first == second == last != culprit
    assert browser.each(".swatch", "getComputedStyle(e).backgroundColor") == [culprit, first]
    assert browser.each(".legend td:first-child") == ["rank 2", "ranks 0-1,3"]


def test_the_tree_quotes_the_culprit_and_unfolds_library_frames(browser, show, document):
    show(document)
    assert browser.each(".branch > summary > b") == ["all ranks", "rank 2", "ranks 0-1,3"]
    assert browser.each(".branch.culprit .own .source span") == [
        "if loss > self.worst:",
        "    dist.barrier()",
    ]
    assert (
        "barrier torch/distributed/distributed_c10d.py:5356" in browser.each(".branch.culprit")[0]
    )
    assert "advance_20" not in browser.each(".branch.culprit")[0]
    browser.click(".branch.culprit .fold > summary")
    assert "advance_20" in browser.each(".branch.culprit")[0]


def test_a_hang_plots_progress_and_the_gpu_of_the_culprit_going_idle(browser, show, document):
    show(document)
    assert browser.each(".plot", "e.ariaLabel") == [
        "Progress",
        "GPU utilization on gpu-00000",
        "GPU power on gpu-00000",
    ]
    assert browser.each("figure:first-child .key li") == ["gpu-00000: 40"]
    gpu = "figure:nth-child(2)"
    ends = browser.each(
        f"{gpu} .curve", "[e.textContent, e.getPointAtLength(e.getTotalLength()).y]"
    )
    assert dict(ends) == {"rank 0": 0, "rank 1": 0, "rank 2 (culprit)": 100, "rank 3": 0}
    strokes = browser.each(f"{gpu} .curve", "getComputedStyle(e).stroke")
    assert len(set(strokes)) == 4
    assert browser.each(f"{gpu} .stroke", "getComputedStyle(e).borderTopColor") == strokes[::-1]


def test_progress_is_flat_only_where_the_job_stood_still(browser, show, document):
    steps = [0] * 5 + [10] * 5 + [20] * 20 + [30] * 5 + [40] * 6
    document["history"] = [
        document["history"][0] | {"seconds": list(range(-40, 1)), "steps": steps, "ranks": []}
    ]
    show(document)
    (path,) = browser.each(".curve", "e.getAttribute('d')")
    heights = [int(y) for y in re.findall(r" (\d+)", path)]
    assert sorted(y for y in set(heights) if heights.count(y) > 1) == [0, 50]


def test_a_hang_draws_who_waits_for_whom(browser, show, document):
    show(document)
    assert browser.each(".waits li div:first-child") == [
        "rank 2 waits for ranks 0-1,3",
        "ranks 0-1,3 wait for rank 2",
    ]
    assert len(browser.each(".arrow.dashed")) == 2


def test_recorded_waits_are_drawn_as_a_chain(browser, show, document):
    blamed, others = document["groups"]
    document["groups"] = [
        blamed | {"activity": "blocked"},
        others | {"ranks": [0, 1]},
        others | {"ranks": [3]},
    ]
    document["waits"] = [
        {"group": 1, "for_group": 2, "is_recorded": True},
        {"group": 2, "for_group": 0, "is_recorded": True},
    ]
    show(document)
    assert browser.each(".waits li div:first-child") == [
        "rank 2 is blocked",
        "ranks 0-1 wait for rank 3",
        "rank 3 waits for rank 2",
    ]
    assert len(browser.each(".arrow:not(.dashed)")) == 2


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("incidents/*/*/incident.json")), ids=lambda path: path.parent.name
)
def test_released_incidents_are_still_drawn(browser, show, path):
    document = read_document(path.parent)
    show(document)
    assert browser.each(".rank.culprit") == [str(each["rank"]) for each in document["culprits"]]


def test_a_memory_incident_leads_with_the_memory(browser, show, tmp_path):
    show(simulated_incidents.leak(tmp_path))
    assert browser.each("section", "e.id") == ["verdict", "plots", "map", "tree"]
    assert browser.each("#tree .badge") == ["LAST SEEN HERE"]
    assert re.match(r"Memory on gpu-00000 \d+ GiB of 256 GiB", browser.each("figcaption")[0])
    rises = dict(browser.each("figure:nth-child(2) .curve", "[e.textContent, e.getBBox().height]"))
    assert [name for name, rise in rises.items() if rise > 0] == ["rank 2 (culprit)"]


def test_one_rank_in_4096_can_be_found_on_the_first_screen(browser, show, document):
    show(grown(document, 4096, culprit=1234))
    assert len(browser.each(".grid g", "0")) == 512
    assert browser.each(".ring", "e.parentNode.firstChild.textContent") == [
        "gpu-00154: ranks 1232-1239"
    ]
    assert browser.each(".rank.culprit") == ["1234"]
    assert browser.each(".legend", "e.getBoundingClientRect().bottom")[0] < 800


def test_it_follows_the_dark_scheme_and_fits_a_phone(browser, show, document):
    def brightness(scheme):
        show(grown(document, 4096, culprit=7), scheme=scheme, width=390)
        assert browser.evaluate("document.documentElement.scrollWidth") <= 390
        colour = browser.each("body", "getComputedStyle(e).backgroundColor")[0]
        return int(re.search(r"\d+", colour)[0])

    assert brightness("dark") < 50 < 200 < brightness("light")


@pytest.mark.parametrize("world_size", [8, 512])
def test_text_from_the_job_stays_text(browser, show, document, world_size):
    document = grown(document, world_size, culprit=2)
    document |= {"job_name": HOSTILE + "\u202e", "summary": HOSTILE, "next": [f"`{HOSTILE}`"]}
    document["nodes"][0]["name"] = document["history"][0]["node"] = HOSTILE
    frame = {"file": HOSTILE, "line": 1, "function": HOSTILE, "source": [[1, HOSTILE]]}
    document["groups"][0]["frames"].insert(0, frame)
    thread = {"role": HOSTILE, "pid": 1, "frames": [frame], "stack_age_s": 0}
    document["groups"][0]["waits_for"] = [thread]
    document["groups"][1] |= {"frames": [], "stack_error": HOSTILE}
    show(document)
    assert browser.each("script, img") == []
    assert len(browser.requests) == 1
    for place in (".summary", "dd code", ".name", ".frame b", ".source span"):
        assert HOSTILE in browser.each(place)
    assert f"{HOSTILE}\\u202e" in browser.evaluate("document.title")


def test_the_policy_would_stop_a_script_that_got_in(browser, document, tmp_path):
    path = tmp_path / "tampered.html"
    path.write_text(incident_html(document).replace("<body>", "<body><script>ran=1</script>"))
    browser.open(path.as_uri())
    assert browser.evaluate("window.ran") is None
    assert "Content Security Policy" in browser.complaints[0]


def test_the_worst_job_is_drawn_quickly_and_the_page_stays_small(document):
    document = grown(document, 16384, culprit=0)
    blamed, others = document["groups"]
    scattered = [{"file": "/srv/train.py", "line": n, "function": "f"} for n in range(1, 1001)]
    document["groups"] = [blamed] + [
        others | {"ranks": list(range(n, 16384, 1000)), "frames": [frame, *others["frames"]]}
        for n, frame in enumerate(scattered, 1)
    ]
    incident_html(document)  # Jinja is loaded.
    started = time.thread_time()
    page = incident_html(document)
    assert time.thread_time() - started < 1
    assert len(page) < 1 << 20
    assert "969 more groups" in page


def test_a_page_that_cannot_be_drawn_still_has_the_report(document, caplog):
    document["history"][0]["seconds"] = ["soon", "later"]
    assert "dist.barrier()" in incident_html(document)
    assert "could not draw" in caplog.text
