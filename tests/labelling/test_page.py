"""The page in a real browser, with a stand-in for SAM."""

import contextlib
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.inference.networks import RESNET
from tests.labelling.bench import SUCCEEDS, TOKEN, VAL, Tab, draw, stored, truth, until
from wsseg.checkpoint import describe
from wsseg.config.inference import InferenceSettings
from wsseg.labelling import studio
from wsseg.models import build_network

pytestmark = pytest.mark.slow


@pytest.fixture
def visit(browser, start):
    """Serves a desk, and opens tabs on it. None may ask another host for anything, or meet a script error."""
    from werkzeug.serving import make_server

    requests, faults, addresses = [], [], {}
    with contextlib.ExitStack() as stack:
        context = browser.new_context(viewport={"width": 1280, "height": 680})

        def visit(desk):
            if desk not in addresses:
                stack.enter_context(desk.session.working())
                server = make_server("127.0.0.1", 0, desk.app, threaded=True)
                threading.Thread(target=server.serve_forever, args=[0.02]).start()
                stack.callback(server.shutdown)
                addresses[desk] = f"http://127.0.0.1:{server.port}/"
            page = context.new_page()
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", faults.append)
            page.goto(f"{addresses[desk]}?token={TOKEN}")
            return Tab(page)

        yield visit
        context.close()
    assert faults == [] and all(url.startswith(tuple(addresses.values())) for url in requests)


def test_each_tool_draws_and_each_step_is_saved_and_can_be_undone(visit, desk):
    tab = visit(desk).find("00.png")
    steps = [tab.mask]
    assert steps[0].any() and not Path("labels/masks").exists()

    def step():
        steps.append(tab.saved().mask)
        assert np.array_equal(
            np.where((saved := stored("labels/masks/00.png.png")) == 255, steps[0], saved), steps[-1]
        )
        return steps[-1]

    tab.drag((6, 6), (38, 34))  # A box redraws the object, spill and all.
    assert np.array_equal(step(), truth("00.png"))
    tab.press("b", "3")
    tab.drag((44, 10.5), (60, 10.5))
    assert (step()[10, 44:60] == 3).all() and (steps[-1] == 3).sum() < 25
    tab.press("e")
    tab.drag((52.5, 5), (52.5, 15))
    assert step()[10, 52] == 0
    tab.press("f", "2")
    tab.click(56, 10)
    assert step()[10, [46, 58]].tolist() == [3, 2]
    tab.click(46, 10, "right")
    assert 3 not in step()
    tab.press("Delete")
    assert np.array_equal(step(), truth("00.png"))

    for mask in reversed(steps[:-1]):
        tab.press("Control+z")
        assert np.array_equal(tab.mask, mask)
    tab.saved()
    assert not Path("labels/masks/00.png.png").exists()
    tab.press("Control+Shift+Z")
    tab.press("Enter")
    tab.saved()
    assert np.array_equal(stored("labels/masks/00.png.png"), truth("00.png"))
    tab.press("Control+z")
    assert tab.saved() and desk.get("state")["counts"]["masks"] == 0


def test_sam_adds_and_removes_by_clicks(visit, desk):
    tab = visit(desk).find("03.png")  # all grey
    tab.press("1")
    tab.click(5, 5)
    assert (tab.saved().mask == 1).all()
    tab.find("00.png").click(20, 20)
    assert np.array_equal(tab.saved().mask > 0, np.ones((48, 64)))  # as large as the last object
    tab.press("c")
    assert np.array_equal(tab.saved().mask, truth("00.png"))
    tab.click(38, 20)
    assert (tab.saved().mask == 1).all()
    tab.click(60, 40, "right")
    assert np.array_equal(tab.saved().mask, truth("00.png"))
    tab.press("n")
    tab.click(20, 20, "right")
    assert not tab.saved().mask.any()


def test_zoom_and_pan_keep_the_brush_on_its_pixel_and_the_mask_is_drawn_there(visit, desk):
    tab = visit(desk).find("03.png")
    tab.page.mouse.move(*(place := tab.at(50.5, 40.5)))
    tab.page.mouse.wheel(0, -120)
    until(lambda: not tab.evaluate("view.isFitted"))
    assert tab.at(50.5, 40.5) == pytest.approx(place, abs=1)
    tab.press("h")
    tab.drag((50, 40), (40, 30))
    tab.press("b")
    tab.click(50, 40)
    assert np.argwhere(tab.mask).tolist() == [[40, 50]]

    def alpha():
        return tab.evaluate(
            """new Promise(requestAnimationFrame).then(() => { const { x, y } = view.toStage(50.5, 40.5);
            return document.getElementById("overlay").getContext("2d").getImageData(x, y, 1, 1).data[3]; })"""
        )

    fainter = alpha()
    tab.press(".", ".")
    assert 0 < fainter < alpha()
    tab.page.keyboard.down("v")
    assert alpha() == 0


def test_a_mask_that_contradicts_the_tags_takes_a_second_press_and_a_held_key_accepts_once(visit, desk):
    tab = visit(desk)
    name = tab.name
    tab.press("Delete", "Enter")
    until(lambda: "Tagged but not drawn" in tab.page.inner_text("#hint"))
    tab.page.keyboard.down("Enter")
    until(lambda: tab.name != name)
    for _ in range(3):
        tab.ready().page.keyboard.down("Enter")
    assert tab.saved() and desk.listed("done") == [name]
    tab.page.keyboard.up("Enter")
    assert tab.go_on("ArrowLeft").name == name
    tab.press("Control+z", "Control+z")
    assert tab.saved().mask.any() and desk.listed("done") == []


def test_a_reload_and_a_second_tab_lose_nothing(visit, desk):
    first = visit(desk).find("03.png")
    second = visit(desk).find("03.png")
    for tab, y in ((first, 10.5), (second, 30.5)):
        tab.page.bring_to_front()
        tab.press("b", "1")
        tab.drag((10, y), (20, y))
    until(lambda: all(tab.mask[[10, 30], 15].all() for tab in (first, second)))

    first.page.bring_to_front()
    first.page.route("**/changes?*", lambda route: route.abort())
    first.drag((10, 40.5), (20, 40.5))
    first.page.wait_for_selector("#trouble:visible")
    first.drag((10, 44.5), (20, 44.5))  # Nothing more is drawn while nothing can be saved.
    first.page.on("dialog", lambda dialog: dialog.accept())
    first.page.unroute("**/changes?*")
    first.page.reload()
    assert first.ready().name == "03.png" and first.mask[[10, 30, 40, 44], 15].tolist() == [1, 1, 1, 0]


def test_tags_are_corrected_and_new_images_join(visit, start):
    table = Path("data/tags.csv")
    table.write_text(table.read_text().replace("04.png,red", "04.png,"))
    Path("new").mkdir()
    draw("41.png").save("new/41.png")
    desk = start(untagged="new")
    desk.finish_chores()
    tab = visit(desk)
    tab.press("t")
    until(lambda: tab.name == "04.png")
    assert "Add red" in tab.ready().page.inner_text("#follow")
    tab.go_on("y")
    tab.page.click("#lists >> text=New")
    until(lambda: tab.name == "joined/new/41.png")
    proposed = set(tab.ready().evaluate("app.sheet.shownTags"))
    tab.press("3", "1", "Control+z", "Enter")
    tab.page.wait_for_selector("text=No new image is left")
    tab.saved()
    tags = json.loads(Path("labels/wsseg-labels.json").read_text())["tags"]
    expected = [name for name in ("red", "green", "blue") if name in proposed ^ {"blue"}]
    assert tags == {"04.png": ["red"], "joined/new/41.png": expected}


def test_without_sam_the_page_says_why_and_the_brush_works(visit, desk, monkeypatch):
    def refuse(device):
        raise OSError("No weights here.")

    monkeypatch.setattr(studio, "load_sam", refuse)
    tab = visit(desk).find("03.png")
    tab.page.wait_for_selector("#outcome >> text=No weights here.")
    tab.press("1")
    tab.click(5, 5)
    assert tab.saved().mask[5, 5] == 1 and tab.page.is_disabled("[data-action=sam]")


def test_rounds_show_progress_failure_and_results(visit, desk):
    for name in ["00.png", *VAL]:
        desk.label(name)
    page = visit(desk).page
    desk.train_with("print('Training: 5/10 steps, 0:12 left'); time.sleep(60)")
    page.click("#train")
    page.wait_for_selector("#round >> text=5/10 steps")
    page.click("#cancel")
    page.wait_for_selector("text=Round 1 was cancelled")
    desk.train_with("sys.exit('Error: <b>The disk is full.')")
    page.click("#train")
    page.wait_for_selector("text=Round 2 failed. Error: <b>The disk is full.")
    desk.train_with(SUCCEEDS)
    page.click("#train")
    page.click("text=See the results")
    page.wait_for_selector("#scores tbody tr:first-child td:nth-child(3) b")
    assert "on 3 images" in page.inner_text("#scores tbody tr")
    assert page.locator("#pairs article").first.locator("figcaption").all_inner_texts() == [
        "model",
        "Round 3",
        "True mask",
    ]
    until(lambda: page.evaluate("document.querySelector('#pairs img').naturalWidth"))


@pytest.mark.filterwarnings("ignore:An image of 4000")
def test_254_classes_a_large_16_bit_image_and_names_that_look_like_markup(visit, start):
    classes, name = ["<img src=x>", *(f"class {number}" for number in range(2, 255))], "<b>é #1 %20&.png"
    network = build_network(RESNET, len(classes))
    weights = {f"network.{key}": value for key, value in network.state_dict().items()}
    settings = InferenceSettings(size=32, threshold=1)
    torch.save({"state_dict": weights, "wsseg": describe(network.spec, classes, settings, {})}, "many.ckpt")
    Path("many").mkdir()
    Image.fromarray(np.full((1000, 4000), 40_000, np.uint16)).save(f"many/{name}")
    Path("many/tags.csv").write_text(
        f"image,tags,split\n{name},{classes[0]};class 200,train", encoding="utf-8"
    )
    Path("many/classes.txt").write_text("\n".join(classes))
    tab = visit(start(ckpt="many.ckpt", data={"name": "folder", "root": "many"}))
    assert tab.name == name and classes[0] in tab.page.inner_text("#classes li")
    assert "class 200" in tab.page.inner_text("#classes li:nth-child(2)")
    assert tab.page.locator("#editor b, #classes img").count() == 0

    tab.press("b", "2", "5", "4")
    tab.click(3990, 990)
    until(lambda: 0 < tab.page.locator("#classes [aria-current=true]").bounding_box()["y"] < 300)
    tab.press("/")
    tab.page.keyboard.type("CLASS 17\n")
    tab.click(10, 10)
    tab.saved()
    mask = stored(f"labels/masks/{name}.png")
    assert mask.shape == (1000, 4000) and (mask[990, 3990], mask[10, 10]) == (254, 17)
    assert tab.page.evaluate("document.documentElement.scrollHeight <= innerHeight")
