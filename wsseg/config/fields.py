"""The one validator of settings: a field's annotation is its rule, and the string under it is its manual.

Example:
    @dataclass(frozen=True)
    class Blur(Settings):
        section: ClassVar[str] = "blur"

        radius: Annotated[int, Range(1, 9)] = 3
        '''In pixels.'''
"""

import ast
import dataclasses
import difflib
import functools
import inspect
import itertools
import math
import os
import reprlib
import textwrap
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, Union


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a number, or on a list's length. Both are included, unless `above` stands for `low`."""

    low: float = -math.inf
    high: float = math.inf
    above: float = -math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and value > self.above

    def __str__(self) -> str:
        start = f"above {self.above:,}" if self.above > -math.inf else f"from {self.low:,}"
        return start if self.high == math.inf else f"{start} to {self.high:,}"


Auto = Literal["auto"]
Fraction = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(above=0)]
Count = Annotated[int, Range(0)]
PositiveCount = Annotated[int, Range(1)]


class Settings:
    """Base of a dataclass whose fields are checked when it is made, and stored as built-in types."""

    section: ClassVar[str] = ""  # what precedes a field's name in a config and in messages
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for name, kind in _kinds(type(self)).items():
            object.__setattr__(self, name, checked(self.key(name), getattr(self, name), kind))

    @classmethod
    def key(cls, name: object) -> str:
        return f"{cls.section}.{name}" if cls.section else str(name)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Raises a ValueError that names the unknown, missing or wrong key."""
        names = _kinds(cls)
        for name in values:
            if name not in names:
                hint = did_you_mean(cls.key(name), list(map(cls.key, names)))
                raise ValueError(f"Unknown key {cls.key(name)!r}.{hint or ' The keys: ' + ', '.join(names)}")
        for field in dataclasses.fields(cls):
            if field.name not in values and _default(field) is dataclasses.MISSING:
                raise ValueError(f"{cls.key(field.name)} is required.")
        return cls(**values)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON, YAML and a checkpoint."""
        return {name: _plain(getattr(self, name)) for name in _kinds(type(self))}


class Documented(NamedTuple):
    name: str
    takes: str
    default: Any  # `dataclasses.MISSING` if the key is required
    meaning: str


def documented(settings: type[Settings]) -> Iterator[Documented]:
    """Each field, for --help and the manual's reference."""
    meanings = {}
    for base in reversed([base for base in settings.__mro__ if "__dataclass_fields__" in vars(base)]):
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for statement, following in itertools.pairwise(definition.body):  # type: ignore[attr-defined]
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                meanings[ast.unparse(statement.target)] = " ".join(ast.literal_eval(following.value).split())
    for field in dataclasses.fields(settings):
        takes = _described(_kinds(settings)[field.name])
        yield Documented(field.name, takes, _plain(_default(field)), meanings.get(field.name, ""))


def did_you_mean(word: str, options: Collection[str], cutoff: float = 0.6) -> str:
    """Names the option that differs only in its section or, failing that, the most similar one."""
    elsewhere = [key for key in options if key.rpartition(".")[2] == word.rpartition(".")[2] != "name"]
    nearest = elsewhere or difflib.get_close_matches(word, options, n=1, cutoff=cutoff)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def checked(key: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`. A whole float serves as an int, and a lone value as a list of one."""
    try:
        return _converted(value, kind)
    except _Mismatch:
        raise ValueError(f"{key} must be {_described(kind)}, but is {_shown(value)}.") from None


class _Mismatch(Exception):
    pass


def _converted(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    is_number = isinstance(value, Real) and not isinstance(value, bool) and _is_finite(value)
    if origin is Annotated:
        value = _converted(value, arguments[0])
        if (len(value) if isinstance(value, Sequence) else value) in arguments[1]:
            return value
    elif origin in (Union, types.UnionType):
        for option in arguments:
            try:
                return _converted(value, option)
            except _Mismatch:
                continue
    elif origin is Literal:
        if any(type(value) is type(option) and value == option for option in arguments):
            return value
    elif origin in (list, tuple):
        items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        return origin(_converted(item, arguments[0]) for item in items)
    elif origin is dict:
        if isinstance(value, Mapping):
            return {name: _converted(item, arguments[1]) for name, item in value.items()}
    elif kind in (int, float):
        if is_number and (kind is float or value % 1 == 0):
            return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is Any or isinstance(value, kind):
        return value
    elif issubclass(kind, Settings) and isinstance(value, Mapping):
        return kind.from_dict(value)
    raise _Mismatch


def _is_finite(value: Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # a whole number beyond any float
        return False


def _described(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        is_list = typing.get_origin(arguments[0]) is not None
        return f"{_described(arguments[0])}{', its length' * is_list} {arguments[1]}"
    if origin in (Union, types.UnionType, Literal):
        options = [_shown(each).strip("'") if origin is Literal else _described(each) for each in arguments]
        return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))
    if origin in (list, tuple):
        return "a list" if arguments[0] is Any else f"a list, each {_described(arguments[0])}"
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Any: "anything"}
    return {**words, type(None): "null"}.get(kind, "a mapping")


def _shown(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.as_dict()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


_hints = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


def _kinds(settings: type) -> dict[str, Any]:
    hints = _hints(settings)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings) if field.init}
