"""Runs docs/tutorial.md as it is written, but with short trainings. The page is used in a real browser."""

import contextlib
import importlib
import json
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.labelling.bench import Tab, open_browser, stored, until

REPOSITORY = Path(__file__).resolve().parents[1]
SHORT = {
    "wsseg-train": ["trainer.max_steps=80", "trainer.accelerator=cpu", "data.batch_size=8", "logger=csv"]
}


def rust_in(name):
    pixels = np.asarray(Image.open(f"plates/{name}")).astype(int)
    return pixels[..., 0] > pixels[..., 2] + 85


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@contextlib.contextmanager
def serving(arguments):
    command = [sys.executable, REPOSITORY / "scripts/label.py", *arguments, "open=false", "device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, next(line.strip() for line in server.stdout if line.startswith("http://127.0.0.1:"))
        finally:
            server.kill()


def label_and_train(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        arguments = [*arguments, f"port={probe.getsockname()[1]}"]
    with open_browser() as browser, browser.new_context() as context:
        context.set_default_timeout(180_000)
        page = context.new_page()
        with serving(arguments) as (server, address):
            page.goto(address)
            tab = Tab(page).find("002.png")
            page.wait_for_selector("#busy", state="hidden")
            if page.is_enabled("[data-action=sam]"):  # It needs SAM's weights.
                rows, columns = np.nonzero(rust_in("002.png"))
                tab.press("1", "Delete")
                tab.drag((columns.min(), rows.min()), (columns.max() + 1, rows.max() + 1))
                assert iou(tab.saved().mask == 1, rust_in("002.png")) > 0.9
            server.kill()
            server.wait()
            tab.press("b", "1")
            tab.click(3, 3)
            page.wait_for_selector("#saving[data-state=stuck]")
            drawn = tab.mask

        with serving(arguments) as (server, address):
            page = context.new_page()
            page.goto(address)
            tab = Tab(page)
            assert tab.name == "002.png" and drawn[3, 3] == 1 and np.array_equal(tab.mask, drawn)
            tab.press("e")
            tab.click(3, 3)
            for _ in range(6):
                name = tab.name
                if "for scoring" in page.inner_text("#about"):
                    tab.press("b", "1")
                    tab.drag((100, 90), (150, 90))
                tab.press("Enter")
                until(lambda name=name: tab.name != name or "Accept again" in page.inner_text("#hint"))
                tab.go_on("Enter") if tab.name == name else tab.ready()
            until(lambda: page.inner_text("#counts") == "4 masks to train on · 2 for scoring")
            page.click("#train")
            page.click("text=See the results")
            page.wait_for_selector("#scores tbody tr:first-child td:nth-child(3) b")
            shown = float(page.inner_text("#scores tbody tr:first-child td:nth-child(3) b"))
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
    return shown


@pytest.mark.slow
def test_the_tutorial_leads_from_tags_through_the_page_to_onnx():
    pytest.importorskip("onnxruntime")
    pytest.importorskip("flask")
    commands = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
    blocks = re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL)
    variables = {}
    for language, text in blocks:
        if language == "python":
            exec(text, variables)
        elif text.startswith("wsseg-label"):
            shown = label_and_train(shlex.split(text)[1:])
        elif not text.startswith("pip install"):
            for command, *arguments in map(shlex.split, text.splitlines()):
                module, function = commands[command].split(":")
                getattr(importlib.import_module(module), function)([*arguments, *SHORT.get(command, [])])

    for folder in ("scores", "labels/rounds/1"):
        assert json.loads(Path(folder, "metrics.json").read_text())["iou"]["rust"] == pytest.approx(
            shown, abs=0.5
        )
    first, second, third = (
        torch.load(f"{run}/checkpoints/last.ckpt") for run in ("runs/tags", "labels/rounds/1", "runs/mould")
    )
    assert torch.equal(first["wsseg_images"]["digests"], second["wsseg_images"]["digests"])
    assert second["global_step"] == 80 and second["wsseg_images"]["labelled"].any()
    assert sorted(third["wsseg"]["classes"]) == ["mould", "rust", "scratch"]
    mask = variables["prediction"].mask
    assert (mask[rust_in("002.png")] == 1).mean() > 0.8 and (mask == 1).mean() < 0.4
    assert (variables["masks"][0] == mask).mean() >= 0.999
    assert (stored("predicted/masks/002.png") == mask).mean() >= 0.999
