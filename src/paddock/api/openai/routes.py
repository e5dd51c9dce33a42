"""The two routes that generate text."""

from fastapi import APIRouter, Response

from paddock.api.generation import Generation
from paddock.api.openai.chat_request import ChatRequest
from paddock.api.openai.choices import ChatChoices, TextChoices
from paddock.api.openai.completion_request import CompletionRequest
from paddock.api.openai.reply import reply
from paddock.api.routing import JsonRoute, RequestContext

router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, context: RequestContext) -> Response:
    """Answers a conversation, formatted by the model's chat template."""
    generation = Generation(context.resolve(body.model), [body.to_request()], context.exchange)
    return await reply(generation, ChatChoices(logprobs=body.logprobs), body)


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, context: RequestContext) -> Response:
    """Continues raw text or token ids."""
    generation = Generation(
        context.resolve(body.model),
        body.to_requests(),
        context.exchange,
        shrink_to_fit="max_tokens" not in body.model_fields_set,
    )
    return await reply(generation, TextChoices(logprobs=body.logprobs is not None), body)
