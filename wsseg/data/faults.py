"""Errors and warnings about a data set, and the lists of names in them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from posixpath import splitext

# Control characters, and the stand-ins for bytes of a file name that are not text.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
LISTED = 20  # names in one message
_WRONG_STRUCTURE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass
class Faults:
    """Faults are collected, not raised, so that one message can list them all."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warn(self, text: str, cases: Sequence[str]) -> None:
        """If there are cases, warn with `text`, in which {} stands for some of them."""
        if cases:
            self.warnings.append(text.replace("{}", some_of(cases, LISTED), 1))

    def warn_of_files(self, text: str, names: Collection[str]) -> None:
        """As `warn`, for names that `summary` can shorten."""
        self.warn(text, [summary(names)] if names else [])

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A fault of the input ends the block, and is kept as an error."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.errors.append(str(error))

    def raise_for_errors(self) -> None:
        if self.errors:
            heading = [f"The data has {len(self.errors):,} errors:"] if len(self.errors) > 1 else []
            raise ValueError("\n  ".join([*heading, *map(printable, self.errors)]))


@contextmanager
def parsing(where: object, *errors: type[Exception]) -> Iterator[None]:
    """What a document of the wrong structure sets off, and a parser's own `errors`, are given its name."""
    caught = _WRONG_STRUCTURE + errors
    try:
        yield
    except caught as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{where}: {cause}.") from None


def unless_faulty() -> suppress:
    """Pass over a bad file while probing. The check reads it again, and names it."""
    return suppress(ValueError, OSError)


def printable(text: str) -> str:
    """Names are users' text: a control character in one must not reach the terminal."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def some_of(names: Sequence[str], shown: int = 5) -> str:
    """`a, b, c and 7 more`, for messages that would otherwise fill the screen."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def summary(names: Iterable[str]) -> str:
    """Files by their top folder and type, so that a thousand of one kind do not hide one of another."""
    kinds = defaultdict(list)
    for name in sorted(names):
        kinds[name.partition("/")[0] if "/" in name else "", splitext(name)[1].lower()].append(name)
    shown = [
        ", ".join(alike) if len(alike) < 4 else f"{alike[0]} and {len(alike) - 1:,} like it"
        for alike in kinds.values()
    ]
    return some_of(shown, LISTED)
