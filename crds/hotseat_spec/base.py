"""Base classes and value types. Python spells fields in snake_case, documents in camelCase."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from hotseat_spec.quantity import MULTIPLIERS

INT_OR_STRING = {"x-kubernetes-int-or-string": True, "anyOf": [{"type": "integer"}, {"type": "string"}]}
KEYED_BY_NAME: dict[str, Any] = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
"""With server-side apply, each entry of such a list may have its own owner."""


class Record(BaseModel):
    """One Hotseat program writes this for another. Unknown fields are ignored, as their versions may differ."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
    )


class Settings(Record):
    """A person writes this, so an unknown field is a mistake."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        # The API server reads null as absent, and a file must mean the same with no cluster.
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def as_set(self) -> dict[str, Any]:
        """Only the fields that the user set, as JSON."""
        return self.model_dump(mode="json", exclude_unset=True)


@dataclass(frozen=True)
class Flag:
    """Marks a field whose command-line flag has a second name."""

    name: str


@dataclass(frozen=True)
class NoFlag:
    """Marks a field that only the operator reads. It has no command-line flag, and is not sent to servers."""


def _with_units(units: dict[str, float], *, whole: bool, examples: str) -> tuple[BeforeValidator, WithJsonSchema]:
    pattern = rf"^([0-9]+(?:\.[0-9]+)?)({'|'.join(units)})?$"

    def parse(value: object) -> object:
        if not isinstance(value, str):
            return value
        match = re.match(pattern, value)
        if match is None:
            raise ValueError(f"{value!r} is not written like {examples}")
        # The result goes into revision ids, so this must stay float arithmetic, though 4.1M comes out as 4099999.
        amount = float(match[1]) * units.get(match[2], 1)
        if amount >= 2**63:
            raise ValueError("is too large")
        return int(amount) if whole else amount

    return BeforeValidator(parse), WithJsonSchema({**INT_OR_STRING, "pattern": pattern})


_SECONDS = _with_units({"ms": 0.001, "s": 1, "m": 60, "h": 3600}, whole=False, examples="30, 30s or 5m")
_BYTE_UNITS = ("Ki", "Mi", "Gi", "Ti", "k", "M", "G", "T")
_BYTES = _with_units({unit: float(MULTIPLIERS[unit]) for unit in _BYTE_UNITS}, whole=True, examples="512Mi or 2Gi")

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False), _SECONDS[0], _SECONDS[1]]
Bytes = Annotated[int, Field(gt=0), _BYTES[0], _BYTES[1]]
