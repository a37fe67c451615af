"""The page in headless Chromium, under a real pointer."""

import shutil

import pytest

from tests.explorer.browser import CHROMIUM, Browser
from tests.explorer.scenes import page_of, promoted, rope

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed"),
    pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed"),
]

NAMES = ["<img src=x onerror=alert(1)>", '"</script><i>', "</svg></pre>&lt;", r"a\N];{", "né 名"]

# Every element whose colour is that of a lit one, by its place and its first text.
LIT = """{
    const colour = getComputedStyle(document.querySelector(".legend .lit")).backgroundColor;
    const paint = (x) => x.matches(".node") ? getComputedStyle(x.firstElementChild).fill
        : x.matches("tspan") ? getComputedStyle(x).stroke : getComputedStyle(x).backgroundColor;
    const place = (x) => x.closest("[data-graph]")?.dataset.graph.concat(" graph")
        ?? x.closest("tr")?.querySelector("b").textContent
        ?? (x.matches("tspan") ? x.closest(".node").querySelector("text").textContent : "nest");
    [...document.querySelectorAll("main :is(.id, .box, .node, tspan)")]
        .filter((x) => paint(x) === colour && getComputedStyle(x).visibility === "visible")
        .map((x) => `${place(x)}: ${(x.querySelector("text") ?? x.firstChild).textContent}`)
        .map((x) => x.replace(/for i\\d+/, "for i"))
}"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def lit(browser):
    return sorted(browser.evaluate(LIT))


def chip(section, row, number):
    return f"""document.querySelectorAll("#{section} .domains tbody tr")[{row}]
        .querySelectorAll(".id")[{number}]"""


def test_hovering_lights_a_group_everywhere_and_nothing_else(browser, tmp_path):
    """One test, since each worker that took a part of it would start its own browser."""
    page = page_of(promoted, rope, lambda: promoted(NAMES), title=NAMES[0])
    page.write(path := tmp_path / "page.html")
    browser.open(path)
    assert lit(browser) == []
    check_the_groups_of_a_promoted_loop(browser)
    check_the_cycle_of_rope(browser)
    check_that_names_stay_text(browser)

    assert [x["request"]["url"] for x in browser.seen("Network.requestWillBeSent")] == [
        path.as_uri()
    ]
    for complaint in ("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening"):
        assert not browser.seen(complaint)
    for dark in (False, True):
        browser.open(path, dark)
        check_the_contrast(browser, dark)


def check_the_groups_of_a_promoted_loop(browser):
    outer_loop_of_y = chip("f1-fused_neg_add", row=2, number=0)
    browser.hover(outer_loop_of_y)
    assert lit(browser) == ["exact graph: {5}", "nest: 5", "y: 5"]

    browser.click("document.querySelector('button[value=loop]')")
    assert lit(browser) == []
    browser.click(outer_loop_of_y)
    shared = ["loop graph: for i{5}", "negated: 2", "nest: 5", "spread: 2", "y: 5"]
    browser.hover("document.querySelector('h1')")
    assert lit(browser) == shared  # the click has pinned it

    inner_loop_of_y = chip("f1-fused_neg_add", row=2, number=1)
    browser.hover(inner_loop_of_y)
    assert lit(browser) == ["loop graph: for i{4}", "nest: 4", "y: 4"]
    browser.press("3")
    assert lit(browser) == [
        "broadcast graph: {4}", "negated: 4", *["nest: 4"] * 3, "spread: 4", "y: 4",
    ]  # fmt: skip

    browser.press("Escape")
    browser.press("4")
    browser.hover("document.querySelector('#f1-fused_neg_add .node.promoted')")
    assert lit(browser) == shared

    # In the other graphs, the loop's IDs lie in several groups.
    browser.click("document.getElementById('all-graphs')")
    browser.hover(outer_loop_of_y)
    others = {x for x in lit(browser) if x not in shared}
    assert others == {
        "exact graph: {2}", "exact graph: {5}", "almost_exact graph: {2}",
        "almost_exact graph: {5}", "broadcast graph: {2} ~ {5}",
    }  # fmt: skip
    browser.click("document.getElementById('all-graphs')")


def check_the_cycle_of_rope(browser):
    """The two halves of x have one extent, but are two groups. Only the upper one is negated."""
    show(browser, 2)
    browser.press("1")
    browser.hover(chip("f2-fusion", row=6, number=2))
    assert lit(browser) == [
        "T5 = slice: 8", "T5: 8", "T6 = neg: 8", "T6: 8", "T8: 8", "exact graph: {8}",
    ]  # fmt: skip
    assert browser.evaluate("document.querySelector('[data-graph=exact] .lit').matches('.cycle')")


def check_that_names_stay_text(browser):
    show(browser, 3)
    assert browser.evaluate("document.querySelectorAll('img, i, script').length") == 1
    assert browser.evaluate("document.querySelector('h1').textContent") == NAMES[0]
    texts = "[...document.querySelectorAll('#f3-fusion {}')].map((x) => x.textContent)"
    assert browser.evaluate(texts.format(".domains b")) == NAMES
    drawn = browser.evaluate(texts.format(".beside .node text:first-of-type"))
    assert sorted(x.partition(" = ")[0] for x in drawn) == sorted(NAMES)


def check_the_contrast(browser, dark):
    """WCAG asks for a ratio of 4.5 between the luminances of text and of what is behind it."""
    pairs = browser.evaluate("""[
        ...[...document.querySelectorAll("body, .id, .box")].map(getComputedStyle)
            .map((x) => [x.color, x.backgroundColor]),
        ...[...document.querySelectorAll(".node")].map((x) =>
            [x.querySelector("text"), x.firstElementChild].map((y) => getComputedStyle(y).fill)),
    ]""")

    def luminance(colour):
        channels = (int(x) / 255 for x in colour.removeprefix("rgb(")[:-1].split(","))
        linear = (x / 12.92 if x < 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels)
        return 0.05 + sum(x * weight for x, weight in zip(linear, (0.2126, 0.7152, 0.0722)))

    ratios = [luminance(ink) / luminance(paper) for ink, paper in pairs]
    assert (ratios[0] > 1) == dark
    assert min(max(x, 1 / x) for x in ratios) >= 4.5


def show(browser, number):
    browser.evaluate(
        "moved = new Promise((done) => addEventListener('hashchange', () => done())); 0"
    )
    browser.click(f"document.querySelectorAll('nav a')[{number - 1}]")
    browser.evaluate("moved")
    shown = "[...document.querySelectorAll('article:not([hidden])')].map((x) => x.id)"
    assert browser.evaluate(shown) == [f"f{number}"]
