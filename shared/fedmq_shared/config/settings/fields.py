"""What settings are declared with: their types, `about`, and the `Group` that holds them."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
)

from fedmq_shared.config import specs
from fedmq_shared.config.fleet import DeviceClass, as_tables, checked_fleet, read_fleet
from fedmq_shared.config.units import MAX_SIZE, parse_duration, parse_size

Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0, le=MAX_SIZE)]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=1e-6, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1)]
Density = Annotated[float, Field(ge=1e-6, le=1)]
Decay = Annotated[float, Field(ge=0, le=0.999999)]  # any nearer to 1, float32 rounds it to 1
Weight = Annotated[float, Field(ge=0, le=1e6)]
Positive = Annotated[int, Field(gt=0, le=10**9)]
Names = Annotated[tuple[str, ...], BeforeValidator(specs.names)]
Location = Annotated[Path, BeforeValidator(specs.path)]
NameOrPath = Annotated[str, BeforeValidator(specs.path)]
Fleet = Annotated[
    tuple[DeviceClass, ...],
    BeforeValidator(read_fleet),
    AfterValidator(checked_fleet),
    PlainSerializer(as_tables),
]


def about(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting: its default, its line of help, and any bounds such as `le=1000`."""
    return Field(default, description=description, **limits)


class Group(BaseModel):
    """A frozen table of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    title: ClassVar[str]
    """Its heading in `--help` and in the manual."""

    def is_given(self, key: str) -> bool:
        """Whether the user or a preset set this, even if to its default. It survives a resume."""
        return key in self.model_fields_set

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("it is not a yes-or-no setting")
        return value
