"""JSON columns that behave alike in SQLite and PostgreSQL."""

from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import JSON, Dialect, TypeDecorator
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import QueryableAttribute
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class Typed(TypeDecorator[Any]):
    """A JSON column that is read and written as a pydantic type."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind = kind
        self._adapter: TypeAdapter[Any] = TypeAdapter(kind | None)

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return self._adapter.dump_python(value, mode="json")

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return self._adapter.validate_python(value)


def field_of(column: QueryableAttribute[Any], name: str) -> Any:
    """PostgreSQL stores a NUL in JSON, but then refuses to look up any field beside it."""
    return _WithoutNul(column)[name]


class _WithoutNul(FunctionElement[Any]):
    type = JSON()
    inherit_cache = True


@compiles(_WithoutNul)
def _without_nul(element: _WithoutNul, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    if compiler.dialect.name != "postgresql":
        return column
    return rf"CAST(replace(CAST({column} AS text), '\u0000', '\ufffd') AS json)"
