"""MLPerf's LoadGen against the daemon. Unofficial: not MLPerf's models, rules or lengths of run."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlperf_loadgen as loadgen

from benchmarks.support.answers import reference
from benchmarks.support.cases import MINILM, Case
from benchmarks.support.daemon import CONCURRENCY, TIMEOUT_S, daemon_of, keep_busy, repository_of
from benchmarks.support.tables import table
from tests.support import published
from tests.support.daemons import triton_inputs

DURATION_S, WARM_UP_REQUESTS = 20, 64
# Server's load, as a share of what Offline reached, and the p99 that it must keep.
SERVER_LOAD, SERVER_BOUND_MS = 0.5, 130
# With fewer, LoadGen cannot vouch for a 90th or a 99th percentile.
LEAST_QUERIES = {"SingleStream": 64, "Offline": 1, "Server": 460}


def library():
    """Each sentence as a request, with its right answer."""

    def sample(text):
        case = Case(text, MINILM.make_path, lambda: published.minilm_inputs([text], length=128))
        return triton_inputs(case.feeds), reference(case)

    return list(map(sample, published.SENTENCES))


def run_scenario(client, samples, scenario, **options):
    """LoadGen's results by their names in its log. The latencies include checking the answer."""
    settings, logs, requests = loadgen.TestSettings(), loadgen.LogSettings(), []
    settings.scenario, settings.mode = scenario, loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms, settings.min_query_count = (
        DURATION_S * 1000,
        LEAST_QUERIES[scenario.name],
    )
    for name, value in options.items():
        setattr(settings, name, value)

    def ask(query_id, index):
        try:
            inputs, expected = samples[index]
            result = client.infer("minilm", inputs, client_timeout=TIMEOUT_S)
            expected.check([result.as_numpy("last_hidden_state")], scenario.name)
        finally:  # Or LoadGen would wait for ever.
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query_id, 0, 0)])

    def issue(queries):
        requests.extend(pool.submit(ask, query.id, query.index) for query in queries)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CONCURRENCY) as pool:
        logs.log_output.outdir, logs.enable_trace = folder, False
        system = loadgen.ConstructSUT(issue, lambda: None)
        source = loadgen.ConstructQSL(len(samples), len(samples), lambda _: None, lambda _: None)
        loadgen.StartTestWithLogSettings(system, source, settings, logs)
        loadgen.DestroyQSL(source)
        loadgen.DestroySUT(system)
        lines = Path(folder, "mlperf_log_detail.txt").read_text().splitlines()
    for request in requests:
        request.result()
    entries = (json.loads(line.removeprefix(":::MLLOG")) for line in lines)
    return {entry["key"]: entry["value"] for entry in entries} | {"answers": len(requests)}


def latency_ms(results, percentile):
    return results[f"result_{percentile:.2f}_percentile_latency_ns"] / 1e6


def row(title, figures, results):
    verdict = results["result_validity"]
    if verdict != "VALID":
        reason = results.get("result_invalid_reason") or "too few queries for the percentile"
        verdict += ": " + " ".join(reason.split())
    return [title, figures, results["answers"], verdict]


def scenarios(client, samples):
    """Each takes its expected speed from the one before."""
    kinds = loadgen.TestScenario
    found = run_scenario(client, samples, kinds.SingleStream)
    median_ms = latency_ms(found, 50)
    yield row(
        "SingleStream", f"p90 {latency_ms(found, 90):.1f} ms, median {median_ms:.1f} ms", found
    )

    # Offline is invalid if it ends early, and requests side by side are quicker than one by one.
    found = run_scenario(client, samples, kinds.Offline, offline_expected_qps=1.3e3 / median_ms)
    capacity_per_s = found["result_samples_per_second"]
    yield row("Offline", f"{capacity_per_s:.1f} a second", found)

    load = {"server_target_qps": SERVER_LOAD * capacity_per_s}
    bound = {"server_target_latency_ns": SERVER_BOUND_MS * 10**6}
    found = run_scenario(client, samples, kinds.Server, **load, **bound)
    rate = found["result_completed_samples_per_sec"]
    title = f"Server, at {SERVER_LOAD:.0%} of Offline, with p99 bound to {SERVER_BOUND_MS} ms"
    yield row(title, f"{rate:.1f} a second, p99 {latency_ms(found, 99):.1f} ms", found)


def main():
    samples = library()
    with (
        repository_of(minilm=MINILM.path.read_bytes()) as repository,
        daemon_of(repository) as daemon,
    ):
        expected = {"last_hidden_state": reference(MINILM).outputs[0]}
        keep_busy(daemon.client, "minilm", MINILM.feeds, expected, range(WARM_UP_REQUESTS))
        headings = [
            f"Unofficial LoadGen: {MINILM.name}",
            "Result",
            "Answers checked",
            "Its verdict",
        ]
        table(headings, scenarios(daemon.client, samples))


if __name__ == "__main__":
    main()
