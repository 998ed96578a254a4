"""The page's HTTP interface, for one user on this machine."""

import hmac
import logging
import threading
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import flask
import waitress.server
from flask import Response, abort, request
from werkzeug.exceptions import HTTPException

from wsseg.config.fields import Count, Positive, Range, Settings
from wsseg.labelling.items import Item
from wsseg.labelling.outlining import Prompts, superseded
from wsseg.labelling.session import Session
from wsseg.labelling.spans import to_spans
from wsseg.labelling.store import Status

ADDRESS = "127.0.0.1"

_HOSTS = (ADDRESS, "localhost", "::1")  # with any port, as an SSH tunnel may have another
_MAX_BYTES = 64 * 2**20
_THREADS = 12  # A browser opens six connections for each address.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_Box = Annotated[tuple[float, ...], Range(4, 4)]


@dataclass(frozen=True)
class _Edit(Settings):
    """The arguments of `LabelFolder.edit`."""

    spans: tuple[Any, ...] = ()
    status: Status | None = None
    draft: str | None = None
    accepted: None | tuple[Any, ...] = None


@dataclass(frozen=True)
class _Change(Settings):
    id: str
    """A page sends a change again if it got no answer, and that must not undo later ones."""
    edit: _Edit | None = None
    tags: None | tuple[str, ...] = None
    """Without an edit: the image's tags, or null for those it came with."""


@dataclass(frozen=True)
class _Outline(Settings):
    """The fields of `Prompts`, and what they are for."""

    clicks: Annotated[tuple[Annotated[tuple[float, ...], Range(3, 3)], ...], Range(0, 100)] = ()
    box: _Box | None = None
    view: _Box | None = None
    usual_area: Positive | None = None
    choice: Count = 0
    value: Count = 0
    """The object's class."""
    draft: str | None = None
    closer: bool = False
    """First prepare a closer window, if one would help. That takes seconds."""


def listen(app: flask.Flask, port: int) -> Any:
    """A server on the loopback address. Its `run()` serves until Ctrl-C, on its `effective_port`."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    return waitress.server.create_server(
        app, host=ADDRESS, port=port, threads=_THREADS, max_request_body_size=_MAX_BYTES
    )


def make_app(session: Session, token: str) -> flask.Flask:
    app = flask.Flask(__name__)
    _guard(app, token)
    _add_image_routes(app, session)

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/project")
    def project() -> dict[str, Any]:
        return session.project()

    @app.get("/api/state")
    def state() -> dict[str, Any]:
        asked = request.args
        shown = session.items.get(asked.get("image", ""))
        return session.state(asked.get("list", "next"), asked.get("search", ""), shown, "tags" not in asked)

    @app.get("/api/results")
    def results() -> dict[str, Any]:
        return session.results()

    @app.post("/api/round")
    def train() -> dict[str, Any]:
        session.trainer.start(session.counts()["masks"])
        return {}

    @app.delete("/api/round")
    def cancel() -> dict[str, Any]:
        session.trainer.cancel()
        return {}

    return app


def _guard(app: flask.Flask, token: str) -> None:
    @app.before_request
    def refuse_strangers() -> None:
        host = request.headers.get("Host", "")
        # Another name that resolves to this machine is a web site's way round the browser's rules.
        if urlsplit(f"//{host}").hostname not in _HOSTS:
            abort(403, "This server answers only as localhost.")
        if request.headers.get("Origin") not in (None, f"http://{host}"):
            abort(403, "This server answers only its own page.")
        is_known = hmac.compare_digest(request.args.get("token", "").encode(), token.encode())
        if not (is_known or request.endpoint == "static"):  # The scripts and styles hold no data.
            abort(403, "Open the whole address that wsseg-label printed. Its token changes at each start.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        """The page tries again after a 5xx, as a full disk may be cleared."""
        if isinstance(error, HTTPException):
            return Response(error.description, error.code, mimetype="text/plain")
        if not isinstance(error, ValueError | OSError | ImportError):
            app.logger.error("A request failed", exc_info=error)
        message = str(error).encode(errors="replace")
        return Response(message, 400 if isinstance(error, ValueError) else 500, mimetype="text/plain")


def _add_image_routes(app: flask.Flask, session: Session) -> None:
    studio, applied, changing = session.studio, deque[str](maxlen=1000), threading.Lock()

    def find(image: str) -> Item:
        return session.items.get(image) or abort(404, "There is no such image.")

    def body() -> dict[str, Any]:
        return request.json if isinstance(request.json, dict) else abort(400, "The body is no JSON object.")

    def as_file(content: bytes, mimetype: str) -> Response:
        return Response(content, mimetype=mimetype, headers={"Cache-Control": "private, max-age=3600"})

    @app.get("/api/images/<image>")
    def sheet(image: str) -> dict[str, Any]:
        return session.sheet(find(image))

    @app.get("/api/images/<image>/picture")
    def picture(image: str) -> Response:
        return as_file(*studio.picture(find(image)))

    @app.get("/api/images/<image>/thumbnail")
    def thumbnail(image: str) -> Response:
        return as_file(*studio.thumbnail(find(image)))

    @app.get("/api/images/<image>/truth")
    def truth(image: str) -> Response:
        return as_file(*session.truth_picture(find(image)))

    @app.get("/api/images/<image>/runs/<run>")
    def overlay(image: str, run: str) -> Response:
        return as_file(*session.overlay(session.runs.find(run), find(image)))

    @app.get("/api/images/<image>/draft")
    def draft(image: str) -> dict[str, Any]:
        run = studio.drafting_run(item := find(image))
        mask = studio.draft(run, item, "tags" not in request.args)
        return {"run": run.key, "title": run.title, "spans": to_spans(mask)}

    @app.post("/api/images/<image>/changes")
    def change(image: str) -> dict[str, Any]:
        item, asked = find(image), _Change.from_dict(body())
        with changing:
            if asked.id not in applied:
                if asked.edit:
                    session.folder.edit(item, **vars(asked.edit))
                else:
                    session.folder.set_tags(item, asked.tags)
                applied.append(asked.id)
            return {"revision": session.folder.revision(item)}

    @app.post("/api/images/<image>/outline")
    def outline(image: str) -> dict[str, Any]:
        item, asked = find(image), _Outline.from_dict(body())
        prompts = Prompts(*(getattr(asked, name) for name in Prompts._fields))
        outliner = studio.outliner(item)
        if asked.closer:
            outliner.look_closer(prompts)
        if not (prompts.clicks or prompts.box):
            return {}
        region, spill = outliner.outline(prompts), None
        if asked.draft and asked.value and session.background:
            spill = superseded(studio.draft(session.runs.find(asked.draft), item), asked.value, region)
        return {
            "region": to_spans(region),
            "superseded": [] if spill is None else to_spans(spill),
            "closer": outliner.closer_window(prompts) is not None,
        }
