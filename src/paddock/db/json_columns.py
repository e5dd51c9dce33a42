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
    """For a number, or to see whether a text is there. It may garble what is not ASCII.

    Before it looks up any field, PostgreSQL decodes every escape in the value. It then refuses
    characters that it has stored: NUL, and under SQL_ASCII all that are not ASCII.
    """
    return _WithoutEscapes(column)[name]


class _WithoutEscapes(FunctionElement[Any]):
    type = JSON()
    inherit_cache = True


@compiles(_WithoutEscapes)
def _without_escapes(element: _WithoutEscapes, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    if compiler.dialect.name != "postgresql":
        return column
    # The JSON stays valid, whether the backslash began an escape or ended one.
    return rf"CAST(replace(CAST({column} AS text), '\u', '\/') AS json)"
