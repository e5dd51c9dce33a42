"""The deploy stage: start a model's replicas, and warm them up."""

from contextlib import aclosing

from paddock.runtimes.protocol import Runtime, Service
from paddock.spec.deployment import ReplicaSpec
from paddock.spec.requests import GenerateRequest, TextPrompt
from paddock.spec.sampling import Sampling


async def deploy(runtime: Runtime, spec: ReplicaSpec) -> Service:
    service = await runtime.deploy(spec)
    try:
        await _warm_up(service)
    except BaseException:
        await service.close()
        raise
    return service


async def _warm_up(service: Service) -> None:
    """Pay for the first reading of the weights now, so that no user's request does."""
    room = service.latest_status.info.max_context - 2  # the prompt is a token, and perhaps a BOS
    request = GenerateRequest(
        prompt=TextPrompt(text="A"),
        sampling=Sampling(temperature=0),
        max_tokens=min(room, 2),
        ignore_eos=True,
    )
    async with aclosing(service.generate(request)) as events:
        async for _ in events:
            pass
