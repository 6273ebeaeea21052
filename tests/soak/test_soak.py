"""A real daemon under everything at once. `make soak` runs it at length.

Without SOAK_SECONDS it has only small models, ends once each kind of event and abuse has happened,
and does not judge growth. Nothing that it asserts depends on how fast the machine is.
"""

import asyncio
import os
import time
from itertools import product
from random import Random

import pytest

from npu.hardware.spec import STCP920
from tests.soak import abuses, embeddings, gauges, pictures, pipelines, streams
from tests.soak.callers import Ways, call, call_in_bursts, connected
from tests.soak.events import Card, Events, keep_up
from tests.soak.ledger import Ledger
from tests.soak.workload import Workload
from tests.support.daemons import serve, wait_until
from tests.support.serving.rig import put_model

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("SOAK_SECONDS", "0"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
ENDINGS = {"cancelled", "past its deadline", "bad input refused", "card dead", "model unloaded"}
ENDINGS |= {"streamed", "stream abandoned", "embedded", "image classified"}
ENDINGS |= {"sequence finished", "sequence lost", "ensemble answered"}


def test_the_daemon_stays_right_and_does_not_grow(tmp_path, use_card, capfd):
    card, ledger = Card(use_card(STCP920)), Ledger()
    workload = Workload(tmp_path / "models", full=bool(SECONDS))
    for name, model in abuses.MODELS.items():
        put_model(workload.root, name, model)
    streams.put_writer(workload.root)
    embeddings.put_embedder(workload.root)
    pictures.put_classifier(workload.root)
    names = [*workload.cases, *abuses.MODELS, streams.MODEL, embeddings.MODEL, pictures.MODEL]
    pipelines.put_models(workload.root)
    names += pipelines.MODELS
    flags = "--model-control=explicit", *abuses.FLAGS, *(f"--load-model={name}" for name in names)
    with serve("--model-repository", workload.root, *flags) as daemon:
        samples = []
        try:
            asyncio.run(soak(daemon, card, workload, ledger, samples))
        finally:  # A run that breaks off has figures too.
            trends = gauges.trends(samples) if len(samples) >= 5 else []
            if SECONDS:
                with capfd.disabled():
                    print(figures(ledger, trends))
        assert not ledger.problems, "\n".join(ledger.problems[:10])
        assert ledger.answers.keys() >= set(product(Ways.NAMES, workload.cases))
        assert not daemon.metric("stc_serving_requests_total", outcome="internal_error")
        wait_until(lambda: not daemon.metric("stc_serving_queued_requests"))
        wait_until(lambda: not daemon.metric("stc_serving_memory_reserved_bytes", use="transfers"))
        wait_until(lambda: not daemon.metric("stc_serving_kv_cache_usage_ratio"))
        for name in names:
            daemon.client.unload_model(name)
        assert card.used_bytes() == 0
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
    log = "\n".join(ledger.unexplained(capfd.readouterr().err))
    assert not log, log  # Whole: pytest would cut a comparison short.
    if SECONDS:
        assert ledger.endings.keys() >= ENDINGS
        assert ledger.joined_batches
        assert [each for each in trends if not each.is_flat] == []


async def soak(daemon, card, workload, ledger, samples):
    """It adds to `samples` each second."""
    random, pid = Random(SEED), daemon.process.pid
    async with (
        connected(daemon) as ways,
        streams.streaming(daemon, ways.control, ledger, random) as writing,
    ):
        for cases in workload.cases.values():
            for way in Ways.NAMES:
                await call(ways, way, cases[0], ledger)
        embedding = embeddings.Embeddings(writing.client, ways.control, ledger, random)
        seeing = pictures.Pictures(daemon, writing.client, ways.control, ledger, random)
        pipeline = pipelines.Pipelines(ways.control, workload.root, ledger, random)
        events = Events(card, ways.control, workload, ledger, random)
        abuse = abuses.Abuses(daemon, card, ways, ledger, random)
        stopped, spared = asyncio.Future(), asyncio.Future()
        start_s = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for way in Ways.NAMES:
                tasks.create_task(
                    call_in_bursts(ways, way, workload, ledger, random, lambda: not stopped.done())
                )
            pauses_s = {events.faults: 2 if SECONDS else 0, events.reloads: 1.5, events.kills: 10}
            pauses_s |= {abuse.abandoned_runs: 5 if SECONDS else 0, abuse.impossible_requests: 10}
            pauses_s |= {writing.bursts: 0.3, writing.reloads: 15}
            pauses_s |= {embedding.bursts: 0.2, embedding.reloads: 20}
            pauses_s |= {seeing.bursts: 0.3 if SECONDS else 0, seeing.reloads: 20}
            pauses_s |= {pipeline.sequences: 0.2, pipeline.ensembles: 0.2, pipeline.reloads: 10}
            # These hold memory and descriptors for seconds, so they are too rare to move a median.
            holding = [abuse.unread_answers, abuse.idle_connections]
            holding += [abuse.stalled_uploads, abuse.trickling_uploads]
            for series, pause_s in (pauses_s | dict.fromkeys(holding, 30)).items():
                tasks.create_task(keep_up(series(), pause_s, ledger, stopped))
            tasks.create_task(keep_up(abuse.harmed_workers(), 8 if SECONDS else 0, ledger, spared))

            def has_passed(share):
                names = Events.NAMES | abuse.NAMES | writing.NAMES | embedding.NAMES | seeing.NAMES
                names |= pipeline.NAMES
                has_met_all = ledger.events.keys() == names
                return has_met_all and time.monotonic() - start_s >= share * SECONDS

            while not (ledger.problems or has_passed(1)):
                if has_passed(gauges.HARMING_SHARE):
                    spared.cancel()
                    seeing.spares_decoders = True
                await asyncio.sleep(1)
                samples.append(gauges.sample(pid, card))
                ledger.joined_batches = ledger.joined_batches or await has_joined(ways.control)
            spared.cancel()
            stopped.cancel()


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
        f"{'median of fifth':24}{''.join(f'{n:8}' for n in range(1, 6))}    peak  may rise",
    ]
    for name, medians, peak in trends:
        values = "".join(f"{each:8.1f}" for each in (*medians, peak))
        lines.append(f"{name:24}{values}{gauges.ALLOWANCES[name]:10}")
    return "\n".join(lines)
