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
        if index and first.done():  # It has been refused.
            return
        deltas = generator.generate(requests[index], is_first_choice=not index)
        async with aclosing(deltas):
            async for delta in deltas:
                await take(index, delta)

    try:
        async with asyncio.TaskGroup() as group:
            first = group.create_task(run(0))
            for index in range(1, len(requests)):
                group.create_task(run(index))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
