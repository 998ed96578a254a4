"""wsseg-label: correct masks and tags in the browser, and train again on them."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib.util
import os
import secrets
import sys
import threading
import webbrowser
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.compose import to_yaml
from wsseg.cli.stored_data import data_to_read
from wsseg.config.command import CheckpointKeys, DeviceKeys, Values, merged, section
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.fields import Range
from wsseg.files import locked, write_atomically
from wsseg.progress import say, showing_progress

if TYPE_CHECKING:
    from wsseg.labelling.session import Session

ABOUT = """
Open a page on which to correct a run's masks and tags, train again on them, and read each class's score.
Every change is saved at once in labels=, which data.train_masks reads.

examples:
  wsseg-label ckpt=outputs/run
  wsseg-label ckpt=outputs/run labels=my_labels untagged=new_images
  wsseg-label ckpt=outputs/run open=false      then, on your own computer: ssh -L 8731:localhost:8731 <host>
"""
_USUAL_PORT = 8731


@dataclass(frozen=True, kw_only=True)
class SessionKeys(DeviceKeys, CheckpointKeys):
    inputs: ClassVar[tuple[str, ...]] = ("untagged",)

    labels: str = "labels"
    """The folder for masks, corrected tags and rounds, which `data.train_masks` reads. If it holds earlier
    labels, the work goes on from there."""
    untagged: str | None = None
    """A folder of further images with no tags. Each joins the training set once it has tags or a mask."""
    data: Values = section(DATA_SETTINGS)
    """The run's own, unless `data=` or these keys say otherwise."""


@dataclass(frozen=True, kw_only=True)
class LabelSettings(SessionKeys):
    port: Annotated[int, Range(0, 65535)] | None = None
    """On the loopback address. 0: any that is free. null: 8731 if it is free, and else any."""
    open: bool = True
    """Open the page in a browser, if this machine has a screen."""


def _run(job: Job[LabelSettings]) -> None:
    settings = job.settings
    if not all(map(importlib.util.find_spec, ("flask", "waitress"))):
        raise ImportError('wsseg-label needs the label extra. In a clone: pip install ".[label]"')
    import_quickly("wsseg.cli.model")
    from wsseg.labelling.server import ADDRESS, make_app
    from wsseg.ops import use_backend

    token = secrets.token_urlsafe(24)
    with (
        use_backend(settings.ops),
        open_session(settings) as session,
        session.working(),
        showing_progress(False),
    ):
        server = _listen(make_app(session, token), settings.port)
        address = f"http://{ADDRESS}:{server.effective_port}/?token={token}"
        say(f"Labels are saved in {settings.labels}. Ctrl-C stops the server.\n{address}")
        # With no screen, webbrowser would start a text browser in this terminal.
        has_screen = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
        if settings.open and has_screen and "SSH_CONNECTION" not in os.environ:
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        with contextlib.closing(server):
            server.run()
    say(f"To train on these labels, add data.train_masks={settings.labels} to wsseg-train.")


@contextlib.contextmanager
def open_session(settings: SessionKeys) -> Iterator[Session]:
    """All that the page works on, but for its server."""
    from wsseg.checkpoint import find_checkpoint
    from wsseg.cli.model import open_model
    from wsseg.data import RunSplit, labels_folder, open_dataset
    from wsseg.labelling.items import list_items
    from wsseg.labelling.session import Session
    from wsseg.labelling.store import LabelFolder, read_marker

    @functools.lru_cache(maxsize=1)
    def open_run(path: Path) -> Any:
        return open_model({"ckpt": str(path), "backbone": settings.backbone}, settings.device)

    labels = Path(settings.labels)
    data = data_to_read(settings.data, settings.ckpt)
    # The page lays its own labels over the data, so it must not find an older state of them there.
    data["train_masks"] = _other_masks(data.get("train_masks"), labels) or None
    checkpoint, predictor = open_run(start := find_checkpoint(settings.ckpt).resolve())
    read_marker(labels, predictor.classes)
    split_file = labels / labels_folder.SPLIT
    split = RunSplit.read(split_file) if split_file.exists() else RunSplit.from_checkpoint(checkpoint)
    images = open_dataset(data, predictor.pixels, split=split)
    if images.classes != predictor.classes:
        raise ValueError(
            "The data's classes are not the model's. Train on the data as it is now, and label that run."
        )
    items = list_items(
        images, labels, Path(settings.untagged) if settings.untagged else None, predictor.pixels
    )

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(labels))
        except BlockingIOError:
            raise BlockingIOError(
                f"Another wsseg-label works on {labels}. Use its page, or stop it."
            ) from None
        folder = LabelFolder(labels, images.classes)
        folder.require_same(items)
        if not split_file.exists():
            write_atomically(split_file, images.split_json())
        command = functools.partial(_train_command, settings, data, images.background)
        yield Session(folder, items, start, open_run, command, images.background)


def _other_masks(given: str | list[str] | None, labels: Path) -> list[str]:
    paths = [given] if isinstance(given, str) else given or []
    return [path for path in paths if not Path(path).resolve().is_relative_to(labels.resolve())]


def _train_command(
    settings: SessionKeys, data: Values, background: bool, labels: Path, out: Path
) -> list[str]:
    """With what the user set for the first run, so that what was left open is chosen anew."""
    from wsseg.cli.train_config import requested_config
    from wsseg.data import labels_folder

    config = merged(requested_config(settings.ckpt), {"data": settings.data, "out": str(out)})
    config["data"] = {**config["data"], "train_masks": [*(data["train_masks"] or ()), str(labels)]}
    if data["name"] == "folder":  # The other readers' splits are given.
        config["data"]["split_from"] = str(labels / labels_folder.SPLIT)
    if not background:  # A gap in a drawn mask must not be taken for background.
        config["data"]["background"] = False
    if settings.backbone:
        config = merged(config, {"model": {"backbone": settings.backbone}})
    write_atomically(out.with_suffix(".yaml"), to_yaml(config).encode())
    return [
        sys.executable,
        "-m",
        "wsseg.cli.train",
        f"--config-dir={out.parent}",
        f"--config-name={out.name}",
    ]


def _listen(app: Any, port: int | None) -> Any:
    from wsseg.labelling.server import listen

    try:
        return listen(app, _USUAL_PORT if port is None else port)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(app, 0)
        raise OSError(f"Cannot listen on port {port}: {error.strerror}. port=0 takes any free one.") from None


main = Command("label", LabelSettings, _run, ABOUT)
