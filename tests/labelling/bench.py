"""A small set with known masks, and ways to use the server and the page as their user does."""

import contextlib
import shutil
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.inference.networks import CLASSES, save_checkpoint
from wsseg.cli.label import SessionKeys, open_session
from wsseg.inference.prompts import Segment
from wsseg.labelling.spans import to_spans
from wsseg.labelling.training import Trainer

TOKEN = "secret"
HEIGHT, WIDTH = 48, 64
NAMES = [f"{number:02}.png" for number in range(36)]
TRAIN, VAL = NAMES[:24], NAMES[24:]


def truth(name):
    """One block of red, green or blue. Every fourth image has none."""
    number, mask = int(Path(name).stem), np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[8:32, 8 + number % 8 : 36] = (number + 1) % 4
    return mask


def draw(name):
    colours = np.array([(100, 100, 100), (230, 25, 25), (25, 230, 25), (25, 25, 230)], np.uint8)
    grain = np.random.default_rng(int(Path(name).stem)).integers(0, 8, (HEIGHT, WIDTH, 3), np.uint8)
    return Image.fromarray(colours[truth(name)] + grain)


def tags_of(name):
    return [CLASSES[value - 1] for value in np.unique(truth(name)) if value]


def make_data(root):
    root.mkdir()
    rows = ["image,tags,split"]
    for name in NAMES:
        draw(name).save(root / name)
        rows.append(f"{name},{';'.join(tags_of(name))},{'val' if name in VAL else 'train'}")
    (root / "tags.csv").write_text("\n".join(rows))
    (root / "classes.txt").write_text("\n".join(CLASSES))


def save_model(path, **keys):
    return save_checkpoint(path, config={"data": {"name": "folder", "root": "data"}}, **keys)


def stored(path):
    return np.array(Image.open(path))


class FlatColours:
    """Stands in for `EmbeddedImage`. An object has the colour of its clicks, or of its box's middle."""

    def __init__(self, image, device, window=None):
        self.image, self.window = image.float(), window or (0, 0, image.shape[2], image.shape[1])

    def alike(self, x, y):
        return (self.image - self.image[:, int(y), int(x), None, None]).abs().amax(dim=0) < 30

    def segment(self, prompts):
        [(inside, outside, box, _)] = prompts
        middles = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)] if box else []
        region = torch.stack([self.alike(*point) for point in [*inside, *middles]]).any(dim=0)
        for point in outside:
            region &= ~self.alike(*point)
        x0, y0, x1, y1 = self.window
        logits = 2.0 * region[y0:y1, x0:x1] - 1
        return [[Segment(logits, 0.9, self.window), Segment(torch.ones_like(logits), 0.5, self.window)]]


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "It did not happen in time."
        time.sleep(0.02)
    return result


class Desk:
    """The server, through its HTTP interface. Images go by name."""

    def __init__(self, session):
        from wsseg.labelling.server import make_app

        self.session, self.app = session, make_app(session, TOKEN)
        self.ids = {item.name: item.id for item in session.items.values()}

    def request(self, method, path, body=None, **query):
        address = f"/api/{path.format(*[self.ids.get(query.pop('of', None))])}"
        return self.app.test_client().open(
            address, method=method, json=body, query_string={"token": TOKEN, **query}
        )

    def get(self, path, **query):
        response = self.request("GET", path, **query)
        assert response.status_code == 200, response.text
        return response.json

    def listed(self, name, **query):
        return [item["name"] for item in self.get("state", list=name, **query)["list"]]

    def change(self, name, **body):
        response = self.request("POST", "images/{}/changes", {"id": uuid.uuid4().hex, **body}, of=name)
        assert response.status_code == 200, response.text

    def label(self, name, mask=None):
        self.change(
            name, edit={"accepted": to_spans(truth(name) if mask is None else mask), "status": "done"}
        )

    def finish_chores(self):
        for _ in range(1000):
            if (chore := next(self.session.chores(), None)) is None:
                return
            with contextlib.suppress(ValueError, OSError):
                chore()
        raise AssertionError("The chores never end.")

    def train_with(self, script):
        """A round runs this Python in the place of wsseg-train, with its run folder as `out`."""
        code = f"import pathlib, shutil, sys, time; out = pathlib.Path(sys.argv[1])\n{script}"
        self.session.trainer = Trainer(
            self.session.folder, lambda labels, out: [sys.executable, "-c", code, out]
        )


SUCCEEDS = """
(out / "checkpoints").mkdir(parents=True)
shutil.copy("model.ckpt", out / "checkpoints/last.ckpt")
(out / "metrics.json").write_text("{}")
"""


@contextlib.contextmanager
def open_desk(ckpt="model.ckpt", **keys):
    pytest.importorskip("flask")
    with open_session(SessionKeys(ckpt=ckpt, device="cpu", **keys)) as session:
        yield Desk(session)
        session.trainer.cancel()


@contextlib.contextmanager
def open_browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        with playwright.chromium.launch(executable_path=executable, args=flags) as browser:
            yield browser


class Tab:
    """A browser tab. Places are in the image's pixels."""

    def __init__(self, page):
        self.page = page
        self.ready()

    def ready(self):
        self.page.wait_for_selector("#accept:enabled")
        return self.saved()

    def saved(self):
        self.evaluate("import('./static/sam.js').then(({ sam }) => sam.settled())")
        self.page.wait_for_selector("#saving[data-state=saved]")
        return self

    def evaluate(self, expression):
        modules = "Promise.all([import('./static/app.js'), import('./static/view.js')])"
        return self.page.evaluate(f"{modules}.then(([{{ app }}, {{ view }}]) => {expression})")

    @property
    def name(self):
        return self.page.inner_text("#name")

    @property
    def mask(self):
        values, width = self.evaluate("[[...app.sheet.shown()], app.sheet.width]")
        return np.array(values, np.uint8).reshape(-1, width)

    def at(self, x, y):
        stage, point = self.page.locator("#stage").bounding_box(), self.evaluate(f"view.toStage({x}, {y})")
        return stage["x"] + point["x"], stage["y"] + point["y"]

    def click(self, x, y, button="left"):
        self.page.mouse.click(*self.at(x + 0.5, y + 0.5), button=button)

    def drag(self, start, end):
        self.page.mouse.move(*self.at(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.at(*end), steps=2)
        self.page.mouse.up()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def go_on(self, *keys):
        """Presses keys that lead to another image."""
        name = self.name
        self.press(*keys)
        until(lambda: self.name != name)
        return self.ready()

    def find(self, name):
        self.page.fill("#find-image", name)
        self.press("Enter")
        until(lambda: self.name.endswith(name))
        return self.ready()
