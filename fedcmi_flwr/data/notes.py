"""What is known of data given from Python that its file's columns or arrays cannot say."""

from typing import Self

from pydantic import BaseModel, ValidationError

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

NOTES = "__fedcmi__"  # the name of their JSON: an array of an .npz, or a key of Parquet's metadata


class Notes(BaseModel, frozen=True):
    classes: tuple[str, ...] = ()  # in their own order
    warnings: tuple[str, ...] = ()

    @classmethod
    def read(cls, stored: bytes | None) -> Self:
        try:
            return cls() if stored is None else cls.model_validate_json(stored)
        except ValidationError as error:
            raise InputError(f"data.source has a damaged entry {NOTES}.") from error

    def warning(self, text: str) -> Self:
        return self.model_copy(update={"warnings": (*self.warnings, text)})

    def applied_to(self, data: DataKeys) -> DataKeys:
        if data.classes or not self.classes:
            return data
        return data.model_copy(update={"classes": list(self.classes)})
