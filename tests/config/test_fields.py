from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import pytest

from wsseg.config.fields import Auto, Fraction, Positive, Range, Settings, documented


@dataclass(frozen=True)
class Inner(Settings):
    section: ClassVar[str] = "blur.inner"
    on: bool = False


@dataclass(frozen=True)
class Blur(Settings):
    section: ClassVar[str] = "blur"

    radius: Annotated[int, Range(1, 9)] | Auto = "auto"
    """In
    pixels."""
    share: Fraction = 0.5
    scales: Annotated[tuple[Positive, ...], Range(1, 2)] = (1.0,)
    kind: Literal["box", "gauss"] = "box"
    file: str | None = None
    inner: Inner = field(default_factory=Inner)


def test_values_are_stored_as_built_in_types():
    given = {"radius": 3.0, "share": np.float32(0.25), "scales": 2, "file": Path("a"), "inner": {"on": True}}
    plain = Blur.from_dict(given).as_dict()
    assert plain == {**given, "scales": [2.0], "kind": "box", "file": "a"}
    assert (type(plain["radius"]), type(plain["share"])) == (int, float)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"radius": 2.5}, "blur.radius must be a whole number from 1 to 9 or auto, but is 2.5."),
        ({"radius": True}, "but is true."),
        ({"share": float("nan")}, "blur.share must be a number from 0 to 1, but is nan."),
        ({"scales": [1, 0]}, "each a number above 0"),
        ({"scales": []}, "its length from 1 to 2"),
        ({"kind": None}, "blur.kind must be box or gauss, but is null."),
        ({"inner": {"on": 1}}, "blur.inner.on must be true or false"),
        ({"radios": 2}, "Unknown key 'blur.radios'. Did you mean 'blur.radius'?"),
    ],
)
def test_a_wrong_value_is_named_with_what_its_key_takes(given, message):
    with pytest.raises(ValueError) as error:
        Blur.from_dict(given)
    assert message in str(error.value)


def test_the_string_under_a_field_documents_it():
    assert next(documented(Blur)) == ("radius", "a whole number from 1 to 9 or auto", "auto", "In pixels.")
