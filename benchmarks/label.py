"""What a user of wsseg-label waits for, timed inside a real browser, on the CPU.

The command runs as users start it, with the default model and SAM. The user makes a click a second, six on
each image, and accepts it. Meanwhile the server prepares the next images and surveys the set.
"""

import contextlib
import importlib.util
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import wsseg
from benchmarks.harness import Bench, Row

SIZES = [(640, 480), (4000, 3000)]
COLOURS = {"rust": (170, 70, 30), "mould": (40, 130, 60)}
TRAINED_ON, IMAGES = 16, 200
CLICKS, MS_BETWEEN_CLICKS = 6, 1000
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

# Milliseconds from the next event of that type to the frame after its result, or null for a warning.
_STOPWATCH = """async (type) => {
  const { app } = await import("./static/app.js");
  const { sheet, sheet: { version }, warning } = app;
  const hasResult = () =>
    type === "keydown" ? app.sheet?.isReady && app.sheet !== sheet : sheet.version > version;
  const frame = () => new Promise(requestAnimationFrame);
  window.stopwatch = new Promise((resolve) => addEventListener(type, resolve, { once: true, capture: true }))
    .then(async ({ timeStamp }) => {
      while (!hasResult() && (!app.warning || app.warning === warning)) await frame();
      await frame();
      return hasResult() ? performance.now() - timeStamp : null;
    });
}"""


def run(bench: Bench) -> Iterator[Row]:
    if bench.warm:
        return
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not (chromium and all(map(importlib.util.find_spec, ("playwright", "flask")))):
        print(
            "label is left out: it needs Chromium on PATH, playwright and the label extra.", file=sys.stderr
        )
        return
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        model = Path(scratch, "run")
        keys = ["trainer.max_steps=20", "trainer.accelerator=cpu", "logger=csv"]
        wsseg.train(_generate(Path(scratch, "small"), SIZES[0], TRAINED_ON), model, keys)
        for width, height in SIZES[:1] if bench.small else SIZES:
            root = _generate(Path(scratch, str(width)), (width, height), IMAGES)
            with _serving(model, root) as address, browser.new_page() as page:
                page.set_viewport_size({"width": 1366, "height": 700})
                page.set_default_timeout(120_000)
                page.goto(address)
                waits = _work(page, bench.repeats)
            for name, times in zip(("next image", "SAM click"), waits, strict=True):
                notes: dict[str, float | str] = {"slowest": max(times), "timed": len(times)}
                yield Row(
                    f"Labelling page, {width}x{height}: {name}", "ms", statistics.median(times), notes=notes
                )


def _generate(root: Path, size: tuple[int, int], count: int) -> Path:
    """Grainy plates with a spot in the middle. Beyond the first few, they differ only in a JPEG comment."""
    root.mkdir()
    random, rows, (width, height) = np.random.default_rng(0), ["image,tags"], size
    for number in range(count):
        tag, path = list(COLOURS)[number % 2], root / f"{number}.jpg"
        if number < TRAINED_ON:
            image = Image.fromarray(random.integers(100, 140, (height, width), np.uint8)).convert("RGB")
            corners = np.array([0.35, 0.35, 0.65, 0.65]) + random.uniform(-0.05, 0.05, 4)
            ImageDraw.Draw(image).ellipse((corners * (*size, *size)).tolist(), COLOURS[tag])
            image.save(path)
        else:
            start, rest = b"\xff\xd8", (root / f"{number % TRAINED_ON}.jpg").read_bytes()[2:]
            path.write_bytes(start + b"\xff\xfe\x00\x06%04d" % number + rest)
        rows.append(f"{path.name},{tag}")
    (root / "tags.csv").write_text("\n".join(rows))
    return root


@contextlib.contextmanager
def _serving(model: Path, root: Path) -> Iterator[str]:
    script = Path(__file__).parents[1] / "scripts/label.py"
    keys = [
        f"ckpt={model}",
        f"data.root={root}",
        f"labels={root}-labels",
        "device=cpu",
        "port=0",
        "open=false",
    ]
    with subprocess.Popen([sys.executable, script, *keys], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(line.strip() for line in server.stdout if line.startswith("http"))
        finally:
            server.terminate()
            server.communicate()


def _work(page: Any, images: int) -> tuple[list[float], list[float]]:
    turns, clicks = [], []
    for _ in range(images):
        page.wait_for_selector("#accept:enabled")
        page.wait_for_timeout(MS_BETWEEN_CLICKS)
        page.wait_for_selector("#busy", state="hidden")
        if page.is_disabled("[data-action=sam]"):
            raise ValueError(page.inner_text("#outcome"))
        stage = page.locator("#stage").bounding_box()
        for number in range(CLICKS):
            page.evaluate(_STOPWATCH, "pointerup")
            page.mouse.click(stage["x"] + stage["width"] / 2 + 8 * number, stage["y"] + stage["height"] / 2)
            clicks.append(page.evaluate("window.stopwatch"))
            page.wait_for_timeout(MS_BETWEEN_CLICKS)
        waited = None
        while waited is None:  # A mask that contradicts the tags takes a second press.
            page.evaluate(_STOPWATCH, "keydown")
            page.keyboard.press("Enter")
            waited = page.evaluate("window.stopwatch")
        turns.append(waited)
    if None in clicks:
        raise ValueError(f"SAM did not answer: {page.inner_text('#hint')}")
    return turns, clicks
