"""Generates the choices of one request side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from npu.generation.requests import Delta, GenerationRequest
from serving.engines.generation.generator import Generator


async def generate_all(
    generator: Generator,
    requests: Sequence[GenerationRequest],
    take: Callable[[int, Delta], Awaitable[None]],
) -> None:
    """`take` is given each delta with its request's index. The first error cancels all the work.

    All are submitted before any has a delta, so that a refusal comes before any answer.
    """

    async def run(index: int) -> None:
        async with aclosing(generator.generate(requests[index])) as deltas:
            async for delta in deltas:
                await take(index, delta)

    try:
        async with asyncio.TaskGroup() as group:
            for index in range(len(requests)):
                group.create_task(run(index))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
