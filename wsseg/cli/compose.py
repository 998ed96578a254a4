"""What the user set: their config files, composed by Hydra, with the typed keys on top."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from wsseg.cli.arguments import Argument, escape
from wsseg.cli.schema import Schema, select
from wsseg.config.command import CommandSettings, Values, merged
from wsseg.config.fields import did_you_mean
from wsseg.config.migrations import upgraded

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclass(frozen=True)
class ConfigFiles:
    """Our configs and those in the user's folder."""

    settings: type[CommandSettings]
    name: str | None = None  # of the config to start from
    user_folder: Path | None = None
    read_at: int = field(default_factory=time.monotonic_ns)  # Their files may change between two commands.

    def config(self, arguments: Sequence[Argument]) -> Values:
        """The checked values of the keys that the files or the arguments set."""
        schema, latest = Schema(self.settings), {argument.name: argument for argument in arguments}
        if (model := latest.get("model")) and model.text.startswith("timm/"):
            latest = {"model.name": Argument("", "model.name", model.text)} | latest
        changes = [argument for argument in latest.values() if not self.selects_group(argument)]
        config = upgraded(self._load([argument for argument in latest.values() if argument not in changes]))
        typed = {
            each.name: "+" in each.prefix or select(config, each.name, ...) is not ... for each in changes
        }
        for change in changes:
            change.apply(config, schema.keys.get(change.name))
        quoted = re.findall(r"\$\{([\w.]+)", str(config))
        schema = Schema(self.settings, config)
        return schema.check(
            _resolved(config, schema.defaults()) if "${" in str(config) else config, typed, quoted
        )

    def selects_group(self, argument: Argument) -> bool:
        """Another command's group, such as `model` in prediction, is an unknown key like any other."""
        group = re.split("[/@]", argument.name)[0]
        is_users = self.user_folder is not None and (self.user_folder / group).is_dir()
        return "{" not in argument.text and (group in self.groups() or is_users)

    def groups(self) -> list[str]:
        names = [each.name for each in fields(self.settings) if each.metadata]
        return [name for name in (*names, *["experiment"] * ("method" in names)) if (CONFIGS / name).is_dir()]

    def options(self, group: str) -> list[str]:
        folders = [folder / group for folder in (CONFIGS, self.user_folder) if folder]
        return sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})

    def compose(self, selections: Sequence[Argument] = (), others: Sequence[str] = ()) -> DictConfig:
        """Hydra's whole config for these choices of groups, and further overrides in its own grammar."""
        overrides = (*(override for each in selections for override in self._overrides(each)), *others)
        try:
            return _compose(self.name, self.user_folder, overrides, self.read_at if self.user_folder else 0)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            reason = str(error) or str(error.__cause__)
            raise ValueError(re.split(r"\s*(?:Config s|S)earch path:", reason)[0]) from error
        except UnicodeDecodeError as error:
            line = error.object[: error.end].splitlines()[-1].decode(errors="replace")
            raise ValueError(f"A config file is not UTF-8, at '{line}'. Save it as UTF-8.") from error

    def _load(self, selections: Sequence[Argument]) -> Values:
        if self.name is None and not selections:
            return {}
        config: Any = OmegaConf.to_container(self.compose(selections))
        del config["hydra"]
        if isinstance(config.get("experiment"), dict):
            raise ValueError("Make '# @package _global_' the first line of the experiment's file.")
        if self.name and self.user_folder and selections:
            # A whole config, such as a run's, may hold another model's keys than the one that is now typed.
            own: Any = OmegaConf.to_container(self.compose())
            chosen = replace(self, name=None)._load
            for each in selections:
                if each.name in own and each.name not in own["hydra"]["runtime"]["choices"]:
                    config[each.name] = merged(own[each.name], chosen([each]).get(each.name, {"name": None}))
        return config

    def _overrides(self, selection: Argument) -> list[str]:
        """In Hydra's grammar, which adds a group to the defaults list otherwise than it changes one."""
        group, option = selection.name, re.sub("^timm/.*", "timm", selection.text)
        options = self.options(group)
        if selection.as_sweep(None):
            raise ValueError(f"'{selection}' has several values. Add --multirun for one job each.")
        if not options:
            return [str(selection)]
        is_listed = self.name is not None and group in self.compose().hydra.runtime.choices
        if selection.prefix == "~" or option == "null":
            return [f"~{group}"] * is_listed
        if not re.search(r"[/\[]", option) and option.removesuffix(".yaml") not in options:
            raise ValueError(
                f"There is no {group} '{option}'.{did_you_mean(option, options)} "
                f"The options are: {', '.join(options)}."
            )
        if group == "experiment" and self._lacks_package(f"{group}/{option}"):
            return [*[f"~{group}"] * is_listed, f"+{group}@_global_={option}"]
        return [f"{group}={option}" if is_listed else f"+{group}={option}"]

    def _lacks_package(self, name: str) -> bool:
        """Hydra reads `# @package` only above every other line, be that a comment or `---`."""
        path = Path(self.user_folder or CONFIGS, f"{name.removesuffix('.yaml')}.yaml")
        return path.is_file() and not re.match(rb"\s*#\s*@package", path.read_bytes())


def to_yaml(config: Mapping[str, Any]) -> str:
    """YAML that Hydra reads back as exactly `config`."""
    return OmegaConf.to_yaml(OmegaConf.create(escape(dict(config))))


def create_loader(user_folder: Path | None) -> ConfigLoader:
    """A loader of our own. Hydra's global state, which may be that of the user's app, is left as found."""
    shared = GlobalHydra.instance()
    theirs, version = shared.hydra, str(hydra.version.getbase()) if shared.is_initialized() else "1.3"
    Plugins.instance().register(_UsersFolder)
    shared.clear()
    _UsersFolder.folder = user_folder
    try:
        hydra.initialize_config_dir(str(CONFIGS), JobRuntime().get("name"), version)
        return shared.config_loader()
    finally:
        shared.hydra, _UsersFolder.folder = theirs, None


class _UsersFolder(SearchPathPlugin):
    """`--config-dir`, for which Hydra's Compose API has no argument."""

    folder: ClassVar[Path | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder is not None:
            search_path.append("command-line", f"file://{self.folder.resolve()}")


@functools.lru_cache  # It takes a tenth of a second, and a sweep asks for each job.
def _compose(name: str | None, user_folder: Path | None, overrides: tuple[str, ...], _at: int) -> DictConfig:
    return create_loader(user_folder).load_configuration(name, list(overrides), RunMode.RUN)


def _resolved(config: Values, defaults: Values) -> Values:
    """With each `${...}` replaced. One may refer to a key that is left at its default."""
    whole = defaults | config
    for key in defaults.keys() & config.keys():
        if isinstance(defaults[key], dict) and isinstance(config[key], dict):
            whole[key] = defaults[key] | config[key]
    try:
        values: Any = OmegaConf.to_container(OmegaConf.create(whole), resolve=True)
    except OmegaConfBaseException as error:
        raise ValueError(f"Cannot resolve '{error.full_key}': {str(error).splitlines()[0]}") from error
    return {
        key: {name: values[key][name] for name in value} if isinstance(value, dict) else values[key]
        for key, value in config.items()
    }
