"""The parts that a config gives by `_target_`. Nothing else in wsseg imports by name."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from wsseg.cli.arguments import escape
from wsseg.cli.schema import select

PART_KEYS = (
    "model.backbone",
    "method.seeds",
    "method.refiners",
    "method.extra_losses",
    "callbacks",
    "logger",
)


def named_parts(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a run's config that hold a `_target_`, at any depth, with their values."""
    return {key: select(config, key) for key in PART_KEYS if _targets(select(config, key))}


def build_part(config: Mapping[str, Any], key: str) -> Any:
    """The object, or the list or dict of objects, at `key`. None where it holds no `_target_`."""
    node = select(config, key)
    if not _targets(node):
        if key != "logger" and _holds_arguments(node):
            raise ValueError(f"'{key}' needs a _target_, such as {{_target_:mine.Part}}, but is {node!r}.")
        return None
    if os.getcwd() not in sys.path:  # A console script does not look there, as `python` would.
        sys.path.append(os.getcwd())
    try:
        return instantiate(escape(node), _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"Cannot build {key}: {str(error.__cause__ or error).splitlines()[0]}") from error


@contextlib.contextmanager
def noting_faulty_parts(config: Mapping[str, Any]) -> Iterator[None]:
    """Mark an error that passed through the user's code, which no one-line message of ours explains."""
    try:
        yield
    except Exception as error:
        packages = {target.partition(".")[0] for target in _targets(list(named_parts(config).values()))}
        for module in _modules_passed(error):
            if module.partition(".")[0] in packages - {"wsseg", "lightning", "torch", "__main__"}:
                error.add_note(f"Raised in your part, in the module {module}.")
                break
        raise


def _targets(node: Any) -> list[str]:
    if isinstance(node, dict):
        own = [str(node["_target_"])] if "_target_" in node else []
        return own + _targets(list(node.values()))
    return [target for item in node for target in _targets(item)] if isinstance(node, list) else []


def _holds_arguments(node: Any) -> bool:
    """Unlike a name of ours, a list of such names, or parts that are all switched off by null."""
    if isinstance(node, list):
        return any(map(_holds_arguments, node))
    return isinstance(node, dict) and any(node.values())


def _modules_passed(error: BaseException | None) -> list[str]:
    if error is None:
        return []
    frames = traceback.walk_tb(error.__traceback__)
    return [frame.f_globals.get("__name__", "") for frame, _ in frames] + _modules_passed(error.__cause__)
