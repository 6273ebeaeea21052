"""A real daemon under everything at once. `make soak` runs it at length.

Without SOAK_SECONDS it has three small models, ends once each kind of event has happened, and
does not judge growth. Nothing that it asserts depends on how fast the machine is.
"""

import asyncio
import os
import time
from random import Random

import pytest

from npu.hardware.spec import STCP920
from tests.soak import gauges
from tests.soak.callers import Ways, call, call_in_bursts, connected
from tests.soak.events import Card, Events, keep_up
from tests.soak.ledger import Ledger
from tests.soak.workload import Workload
from tests.support.daemons import serve, wait_until

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("SOAK_SECONDS", "0"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
ENDINGS = {"cancelled", "past its deadline", "bad input refused", "card dead", "model unloaded"}


def test_the_daemon_stays_right_and_does_not_grow(tmp_path, use_card, capfd):
    card, ledger = Card(use_card(STCP920)), Ledger()
    workload = Workload(tmp_path / "models", full=bool(SECONDS))
    loads = [f"--load-model={name}" for name in workload.cases]
    with serve("--model-repository", workload.root, "--model-control=explicit", *loads) as daemon:
        samples = []
        try:
            asyncio.run(soak(daemon, card, workload, ledger, samples))
        finally:  # A run that breaks off has figures too.
            trends = gauges.trends(samples) if len(samples) >= 5 else []
            if SECONDS:
                with capfd.disabled():
                    print(figures(ledger, trends))
        assert not ledger.problems, "\n".join(ledger.problems[:10])
        assert len(ledger.answers) == len(Ways.NAMES) * len(workload.cases)
        assert not daemon.metric("stc_serving_requests_total", outcome="internal_error")
        wait_until(lambda: not daemon.metric("stc_serving_queued_requests"))
        for name in workload.cases:
            daemon.client.unload_model(name)
        assert card.used_bytes() == 0
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
    log = capfd.readouterr().err
    assert not log, log  # Whole: pytest would cut a comparison short.
    if SECONDS:
        assert ledger.endings.keys() >= ENDINGS
        assert ledger.joined_batches
        assert [each for each in trends if not each.is_flat] == []


async def soak(daemon, card, workload, ledger, samples):
    """It adds to `samples` each second."""
    random, pid = Random(SEED), daemon.process.pid
    async with connected(daemon) as ways:
        for cases in workload.cases.values():
            for way in Ways.NAMES:
                await call(ways, way, cases[0], ledger)
        events = Events(card, ways.control, workload, ledger, random)
        stopped = asyncio.get_running_loop().create_future()
        end_s = time.monotonic() + SECONDS
        async with asyncio.TaskGroup() as tasks:
            for way in Ways.NAMES:
                tasks.create_task(
                    call_in_bursts(ways, way, workload, ledger, random, lambda: not stopped.done())
                )
            pauses_s = {events.faults: 2 if SECONDS else 0, events.reloads: 1.5, events.kills: 10}
            for series, pause_s in pauses_s.items():
                tasks.create_task(keep_up(series(), pause_s, ledger, stopped))
            while not ledger.problems and (
                time.monotonic() < end_s or ledger.events.keys() != Events.NAMES
            ):
                await asyncio.sleep(1)
                samples.append(gauges.sample(pid, card))
                ledger.joined_batches = ledger.joined_batches or await has_joined(ways.control)
            stopped.set_result(None)


async def has_joined(client):
    """Whether requests have shared a run. Statistics go with their model, so ask as it runs."""
    statistics = (await client.get_inference_statistics()).model_stats
    return any(each.execution_count < each.inference_stats.success.count for each in statistics)


def figures(ledger, trends):
    def listed(counts):
        return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())

    lines = [
        f"\nsoak of {SECONDS:g} s, SOAK_SEED={SEED}",
        f"requests  {listed(ledger.endings)}",
        f"events    {listed(ledger.events)}",
        f"answers   worst error {ledger.worst_error:.1e}, slowest {ledger.longest_s:.1f} s",
        f"problems  {len(ledger.problems)}",
        f"{'median of fifth':20}{''.join(f'{n:8}' for n in range(1, 6))}    peak  may rise from 3",
    ]
    for name, medians, peak in trends:
        values = "".join(f"{each:8.1f}" for each in (*medians, peak))
        lines.append(f"{name:20}{values}{gauges.ALLOWANCES[name]:10}")
    return "\n".join(lines)
