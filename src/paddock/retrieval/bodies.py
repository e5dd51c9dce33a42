"""OpenAI's embeddings and vLLM's reranking, which is Jina's and Cohere's too, as they are sent."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from paddock.protocols.fields import Fields, Part
from paddock.spec.base import Record
from paddock.spec.requests import EmbedRequest, RerankRequest

MAX_TEXTS = 2048
MAX_TEXT_CHARACTERS = 500_000
MAX_QUERY_CHARACTERS = 20_000  # it is read again with each document

_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
_Ids = Annotated[tuple[StrictInt, ...], Field(min_length=1, fail_fast=True)]
_Count = Annotated[int, Field(ge=1, lt=2**31)]


class _RetrievalBody(Fields):
    harmless = frozenset({"priority", "request_id"})
    synonyms = {"input_type": "prompt_name"}

    model: str | None = Field(default=None, max_length=1024)
    user: Any = Field(default=None, description="It fixes the side in a reranker's canary")
    prompt_name: str | None = Field(
        default=None, max_length=200, description="One of the model's prompts, such as `query`"
    )
    truncate: bool = Field(default=True, description="False refuses a text that is too long")
    truncate_prompt_tokens: _Count | Literal[-1] = Field(
        default=-1, description="A limit below the model's own, which is -1"
    )

    def _shared(self) -> dict[str, Any]:
        limit = self.truncate_prompt_tokens
        given = self.model_dump(include={"prompt_name", "truncate"})
        return given | {"max_tokens": limit if limit > 0 else None}


class EmbeddingsBody(_RetrievalBody):
    input: tuple[_Text | _Ids, ...] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None

    @field_validator(
        "input", mode="before", json_schema_input_type=_Text | _Ids | list[_Text] | list[_Ids]
    )
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        is_ids = isinstance(given, list) and given and isinstance(given[0], int)
        return [given] if isinstance(given, str) or is_ids else given

    @model_validator(mode="after")
    def _ids_take_no_prompt(self) -> Self:
        if self.prompt_name and not all(isinstance(each, str) for each in self.input):
            raise ValueError("Token ids are read as they are. Send text, or leave out prompt_name")
        return self

    def to_request(self) -> EmbedRequest:
        return EmbedRequest(inputs=self.input, dimensions=self.dimensions, **self._shared())


class Document(Part):
    text: _Text


_GivenDocument = Annotated[
    Document,
    BeforeValidator(
        lambda given: {"text": given} if isinstance(given, str) else given,
        json_schema_input_type=_Text | Document,
    ),
]


class RerankBody(_RetrievalBody):
    harmless_at = {"rank_fields": ["text"], "max_chunks_per_doc": 1}

    query: str = Field(max_length=MAX_QUERY_CHARACTERS)
    documents: tuple[_GivenDocument, ...] = Field(
        min_length=1, max_length=MAX_TEXTS, fail_fast=True
    )
    top_n: int = Field(default=0, ge=0, description="0 gives all")
    return_documents: bool = True
    max_tokens_per_doc: _Count | None = None

    def to_request(self) -> RerankRequest:
        return RerankRequest(
            query=self.query,
            documents=tuple(each.text for each in self.documents),
            max_document_tokens=self.max_tokens_per_doc,
            **self._shared(),
        )


class RetrievalUsage(Record):
    prompt_tokens: int
    total_tokens: int


class _RetrievalReply(Record):
    model: str
    usage: RetrievalUsage
    truncated: tuple[int, ...] = Field(description="The index of each text that was cut")


class Embedding(Record):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str = Field(description="For base64, of little-endian float32")


class Embeddings(_RetrievalReply):
    object: Literal["list"] = "list"
    data: list[Embedding]


class RankedText(Record):
    text: str


class RankedDocument(Record):
    index: int
    relevance_score: float
    document: RankedText | None = None


class Ranking(_RetrievalReply):
    id: str
    results: list[RankedDocument] = Field(description="The most relevant first")
