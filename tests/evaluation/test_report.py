import csv
import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from tests.inference.painted import colour_reader, scene
from wsseg.evaluation.finished_run import calibrate_and_score
from wsseg.evaluation.report import RESULT_PATTERNS, write_results
from wsseg.evaluation.scoring import evaluate

CLASSES = ("<b>", "=1+1", '"><img src=x> {{ 7*7 }} é')
LEFT, RIGHT = (0, 0, 16, 32), (48, 0, 64, 32)
RECORDS = [
    scene("<i>right</i>.jpg", {0: LEFT, 2: RIGHT}),
    scene('wrong "&amp;".jpg', {1: RIGHT}, seen={0: RIGHT}),
]


def write_report(out, records):
    if isinstance(records, list):
        return write_results(out, evaluate(colour_reader(CLASSES), records, localization=["corloc"]))
    return write_results(out, calibrate_and_score(colour_reader(CLASSES), **records)[1])


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """Open a report with nothing beside it, and check that it asks for nothing and logs no fault."""
    page = browser.new_page()
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: faults.append(message.text))

    def open_report(records):
        write_report(tmp_path / "out", records)
        page.goto((tmp_path / "out/report.html").rename(tmp_path / "alone.html").as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield open_report
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "alone.html").as_uri()]
    assert faults == []


def cells(page, table):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(f"{table} tbody tr").all()]


@pytest.mark.slow
def test_the_page_shows_scores_confusions_and_images_with_names_as_text(open_report):
    page = open_report(RECORDS)
    assert page.locator("#scores div").first.inner_text().split() == ["62.5", "mIoU"]
    assert [row[:3] for row in cells(page, "#classes")] == [
        [CLASSES[1], "doubtful", "0.0"],
        [CLASSES[0], "uncertain", "50.0"],
        [CLASSES[2], "ok", "100.0"],
    ]
    assert page.locator("#steps b").all_inner_texts() == [CLASSES[1], CLASSES[0]]
    assert cells(page, ".matrix")[2] == ["=1+1", "", "100", "", ""]
    assert cells(page, "#pixel-confusions") == [["=1+1", "<b>", "100.0%"]]
    assert page.locator("#best .name").all_inner_texts() == [RECORDS[0].name]
    assert page.locator("#worst .name").all_inner_texts() == [RECORDS[1].name]
    assert page.locator("#worst figcaption").all_inner_texts() == ["Image", "Predicted", "True mask"]
    assert (page.locator("img").count(), page.locator("i, script").count()) == (6, 0)
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.slow
def test_with_tags_alone_the_page_gives_mistakes_and_no_score_for_masks(open_report):
    page = open_report([replace(record, mask=None, boxes=None) for record in RECORDS])
    assert page.locator("#scores span").all_inner_texts() == ["Masks: not measured", "Tag mAP"]
    assert cells(page, "#decisions")[0] == ["<b>", "0 of 1", "1 of 1", "50.0", "", RECORDS[1].name]
    assert cells(page, "#tag-confusions") == [["=1+1", "<b>", "1"]]
    assert page.locator("#worst .tag").all_inner_texts() == ["<b>, false alarm", "=1+1, missed"]
    assert page.locator("#worst figcaption").all_inner_texts() == ["Image", "Predicted"]
    assert (page.locator("#best").count(), page.locator("i, script").count()) == (0, 0)


@pytest.mark.slow
def test_with_no_val_the_page_shows_each_class_and_says_how_to_measure_it(open_report):
    train = [scene(f"common {n}", {0: LEFT}) for n in range(40)] + [scene("rare", {1: LEFT})]
    page = open_report({"train": train, "val": []})
    assert page.locator("#steps .tag").first.inner_text() == "not measured"
    assert page.locator("#steps code").inner_text() == "wsseg-label ckpt=<run>"
    assert "Tag more images" in page.locator("#steps").inner_text()
    assert "rare" in page.locator("#sample .name").all_inner_texts()


@pytest.mark.slow
def test_the_page_says_why_there_is_no_score(open_report):
    page = open_report([scene("empty", {})])
    assert "no mIoU" in page.locator(".warning").inner_text()
    assert page.locator("#scores b").all_inner_texts() == ["–"]


def test_the_files_are_those_announced_and_hold_names_as_text(tmp_path):
    pictures = write_report(tmp_path, RECORDS)
    announced = {path for pattern in RESULT_PATTERNS for path in tmp_path.glob(pattern)}
    assert announced == {path for path in tmp_path.rglob("*") if path.is_file()} > set(pictures)
    with Image.open(tmp_path / "pictures/worst_1.jpg") as picture:
        assert picture.width > 3 * 320
    assert list(json.loads((tmp_path / "metrics.json").read_bytes())["iou"]) == ["background", *CLASSES]
    assert "<img src=x>" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    rows = csv.DictReader((tmp_path / "per_image.csv").read_text("utf-8-sig").splitlines())
    keys = ("class", "tagged", "present", "overlap", "true_pixels", "predicted_pixels")
    assert [[row[key] for key in keys] for row in rows if row["image"] == RECORDS[1].name] == [
        ["<b>", "0", "1", "0", "0", "512"],
        ["'=1+1", "1", "0", "0", "512", "0"],
    ]


def test_no_file_holds_an_absolute_path(tmp_path):
    secret = tmp_path / "home of someone"
    scores = evaluate(colour_reader(), [scene(f"{secret}/a.jpg", {0: LEFT}, seen={1: LEFT})])
    scores.protocol |= {"ckpt": f"{secret}/run", "data": {"train_masks": [f"{secret}/drawn"]}}
    scores.notes.append(f"Masks such as {secret}/masks/a.png are odd.")
    write_results(tmp_path, scores)
    for name in ("metrics.json", "per_image.csv", "report.html"):
        assert str(tmp_path) not in (tmp_path / name).read_text("utf-8")
