"""The base of every table. Times are seconds since the epoch."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Double, Integer, Text
from sqlalchemy.orm import DeclarativeBase

Json = dict[str, Any]
# SQLite numbers rows by itself only in a column declared as INTEGER, which has 64 bits there.
Serial = BigInteger().with_variant(Integer, "sqlite")


class Base(DeclarativeBase):
    """A change inside a JSON value is not saved: assign a new one."""

    type_annotation_map = {
        str: Text,
        float: Double,
        Json: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
        list[Json]: JSON(none_as_null=True),
    }
