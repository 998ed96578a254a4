"""`key=value` arguments. Hydra's parser reads the value, unless the key takes text: that is as typed."""

import csv
import os
import re
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from wsseg.cli.schema import Key, assign, remove, select
from wsseg.config.command import Values


class Argument(NamedTuple):
    """A `+` or `++` prefix adds a key, and `~` removes one."""

    prefix: str
    name: str
    text: str

    @classmethod
    def parse(cls, argument: str) -> "Argument":
        match = re.fullmatch(r"(\+{0,2}|~)([\w./@-]+)(?:=(.*))?", argument, re.DOTALL)
        if match is None or (match[3] is None and match[1] != "~"):
            raise ValueError(f"Expected key=value, got '{argument}'. Put quotes around a value with spaces.")
        return cls(*match.groups(""))

    def __str__(self) -> str:
        return f"~{self.name}" if self.prefix == "~" else f"{self.prefix}{self.name}={self.text}"

    def apply(self, config: Values, key: Key | None) -> None:
        """Change `config`, whose strings OmegaConf is yet to resolve."""
        if self.prefix == "~":
            remove(config, self.name)
            return
        value, earlier = self._value(key), select(config, self.name)
        are_mappings = isinstance(value, dict) and isinstance(earlier, dict)
        assign(config, self.name, earlier | value if are_mappings else value)

    def as_sweep(self, key: Key | None) -> str | None:
        """In Hydra's grammar, if it has several values. A path that exists is one, commas and all."""
        if not (key and key.takes_text) or self._is_list(key):
            parsed = self._parsed()
            return str(self) if parsed and parsed.is_sweep_override() else None
        values = self.text.split(",")
        is_one = self.name == "out" or os.path.lexists(os.path.expanduser(self.text))
        if is_one or len(values) == 1 or not all(values) or _unquoted(self.text) != self.text:
            return None
        quoted = [QuotedString(_unquoted(text), Quote.double).with_quotes() for text in values]
        return str(self._replace(text=",".join(quoted)))

    def _value(self, key: Key | None) -> Any:
        text = self.text
        if key and self._is_list(key):
            [words] = csv.reader([text[1:-1]], skipinitialspace=True, quotechar="'" if "'," in text else '"')
            return escape([_unquoted(word.strip()) for word in words])
        if key and key.takes_text:
            if not text:
                raise ValueError(f"'{self}' has no value.")
            return key.keywords.get(text, escape(_unquoted(text)))
        if self.as_sweep(key):
            raise ValueError(
                f"'{self}' has several values. Write {self.name}=[{text}] for a list, "
                "or add --multirun for one job each."
            )
        parsed = self._parsed()
        if parsed is None and text.startswith(("[", "{", "'", '"', "${")):
            raise ValueError(f"Cannot read the value in '{self}'. Check its brackets and quotes.")
        return parsed.value() if parsed else text

    def _is_list(self, key: Key) -> bool:
        return key.takes_words and self.text[:1] + self.text[-1:] == "[]" and not os.path.lexists(self.text)

    def _parsed(self) -> Any:
        try:
            return OverridesParser.create().parse_override(f"key={self.text}")
        except HydraException:
            return None


def _unquoted(text: str) -> str:
    """Hydra's users are used to quoting a path a second time."""
    quoted = re.fullmatch(r"(['\"])((?:(?!\1).)+)\1", text, re.DOTALL)
    return quoted[2] if quoted and not os.path.lexists(text) else text


def escape(value: Any) -> Any:
    """`value` with each `${` in its strings marked as plain text for OmegaConf."""
    return _substitute(r"(\\*)\$\{", r"\1\1\\${", value)


def unescape(value: Any) -> Any:
    """Undo `escape` without OmegaConf, which would resolve whatever other `${...}` a file holds."""
    return _substitute(r"(\\*)\1\\\$\{", r"\1${", value)


def _substitute(pattern: str, replacement: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(pattern, replacement, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute(pattern, replacement, item) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value
