"""Drives the feature browser and a report in headless Chromium, opened from disk."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from tiny import run

pytestmark = pytest.mark.peers

MARKUP_TEXT = "</script><b>契約</b>"


@pytest.fixture(scope="module")
def report_url(study_keys, pairs_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("browse")
    (directory / "text.txt").write_text(f"{MARKUP_TEXT}\nabc def\nxyz stu\n")
    run(
        "browse",
        {**study_keys, "data.held_out": directory / "text.txt", "pairs": pairs_file, "top": 20},
        directory / "out",
    )
    return (directory / "out/report.html").as_uri()


@pytest.fixture
def page(report_url):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "blob:")) or errors.append(request.url),
        )
        page.goto(report_url)
        yield page
        assert not errors


def test_links_keys_search_and_order(page, report_url):
    rows = page.locator("#list a")
    expect(rows).to_have_count(40)
    link = rows.nth(25).get_attribute("href")
    page.goto("about:blank")
    page.goto(report_url + link)
    expect(page.locator("h2")).to_have_text(re.compile(rf'Feature {link.split(".")[1]} \(".+"\) layer 1'))
    page.keyboard.press("j")
    expect(rows.nth(26)).to_have_attribute("aria-current", "true")

    page.select_option("#layer", "0")
    page.select_option("#sort", "feature")
    feature_indices = [int(row.get_attribute("href").removeprefix("#L0.")) for row in rows.all()]
    assert len(feature_indices) == 20
    assert feature_indices == sorted(feature_indices)
    page.fill("#search", "no such thing")
    expect(page.locator("#list")).to_have_text("No feature matches.")


def test_label_is_persisted_searchable_and_exported(page):
    link = page.locator("#list a").first.get_attribute("href")
    page.keyboard.press("e")
    page.keyboard.type("jk <i>label</i>")
    page.reload()
    page.keyboard.press("/")
    page.keyboard.type("<I>LABEL")
    expect(page.locator("#list a")).to_have_count(1)
    with page.expect_download() as download:
        page.click("#export")
    assert json.loads(download.value.path().read_text()) == [
        {"layer": 0, "feature": int(link.split(".")[1]), "label": "jk <i>label</i>"}
    ]


def test_text_is_escaped_and_fits_narrow_viewport(page):
    page.set_viewport_size({"width": 360, "height": 700})
    visible_text = ""
    for row in page.locator("#list a").all()[:10]:
        row.click()
        expect(row).to_have_attribute("aria-current", "true")
        visible_text += page.locator("main").inner_text()
        assert page.locator("main b").count() == 0
        assert page.evaluate(
            "[document.body, document.querySelector('main')].every(e => e.scrollWidth <= 360)"
        )
    assert "</script><b>契約" in visible_text
    assert "TRANSLATIONS" in visible_text
    assert "\ufffd" not in visible_text


@pytest.mark.parametrize(("scheme", "background"), [("light", "255, 255, 255"), ("dark", "13, 17, 23")])
def test_report_fits_phone_and_follows_colour_scheme(page, study_keys, scheme, background):
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme=scheme)
    expect(page.locator("body")).to_have_css("background-color", f"rgb({background})")
    page.goto((study_keys["saes"] / "report.html").as_uri())
    expect(page.locator("body")).to_have_css("background-color", f"rgb({background})")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    right_edges = page.locator("td").evaluate_all("cells => cells.map(e => e.getBoundingClientRect().right)")
    assert 0 < min(right_edges) <= max(right_edges) <= 390
    figure_corner = page.locator("img").first.evaluate(
        """image => {
            const context = document.createElement("canvas").getContext("2d");
            context.drawImage(image, 0, 0);
            return context.getImageData(1, 1, 1, 1).data.slice(0, 3).join(", ");
        }"""
    )
    assert figure_corner == background
