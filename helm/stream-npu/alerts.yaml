# A plain Prometheus rule file, which the chart also ships as a PrometheusRule. There, a number that
# is followed by a value's name in a comment is replaced by that value of monitoring.prometheusRule.
groups:
  - name: stream-npu-nodes
    rules:
      - alert: NPUCardUnhealthy
        expr: min by (node, card) (stc_npu_healthy) == 0
        for: 10s
        labels: {severity: warning}
        annotations:
          summary: Card {{ $labels.card }} of node {{ $labels.node }} has a dead NPC cluster.
          runbook: docs/kubernetes/runbook.md#npucardunhealthy

      - alert: NPUPodOnDeadCard
        expr: |
          max by (node, card, holder_namespace, holder_pod) (
            stc_npu_allocation_info and on (node, npc_cluster) stc_npu_cluster_healthy == 0
          )
        for: 10s
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.holder_namespace }}/{{ $labels.holder_pod }} has a dead NPC cluster
            of card {{ $labels.card }} on node {{ $labels.node }}.
          runbook: docs/kubernetes/runbook.md#npupodondeadcard

      - alert: NPUPluginMissing
        expr: max by (node) (stc_npu_plugin_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No device plugin offers the cards of node {{ $labels.node }}.
          runbook: docs/kubernetes/runbook.md#npupluginmissing

      - alert: NPUMetricsMissing
        expr: max by (namespace, pod) (up{app_kubernetes_io_name="stream-npu"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pod {{ $labels.pod }} cannot be scraped, so its other alerts cannot fire.
          runbook: docs/kubernetes/runbook.md#npumetricsmissing

  - name: stream-npu-serving
    rules:
      # A model that no daemon has loaded has no series but the controller's.
      - alert: NPUModelUnavailable
        expr: |
          (
            sum by (namespace, model) (stc_serving_model_ready)
            or max by (namespace, model) (stc_controller_model_ready_nodes)
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No node has model {{ $labels.model }} ready.
          runbook: docs/kubernetes/runbook.md#npumodelunavailable

      # The daemons' own series cover models that are no NPUModel, and the controller's absence.
      - alert: NPUModelUnready
        expr: |
          max by (namespace, model) (
            stc_controller_model_desired_nodes - stc_controller_model_ready_nodes
          ) > 0
          or count by (namespace, model) (stc_serving_model_ready == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Model {{ $labels.model }} is not ready on {{ $value }} of its nodes.
          runbook: docs/kubernetes/runbook.md#npumodelunready

      # Each of these waits as long as its window, so that one bad moment does not fire it.
      - alert: NPUServingErrors
        expr: |
          sum by (namespace, model) (rate(stc_serving_requests_total{
            outcome=~"bad_model|device_error|internal_error|memory_full|model_unavailable|out_of_memory|queue_full|queue_timeout"
          }[5m]))
          / sum by (namespace, model) (rate(stc_serving_requests_total[5m]))
          > 0.05 # errorRatio
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ humanizePercentage $value }} of the requests
            {{ with $labels.model }}for model {{ . }}{{ else }}that reach no model{{ end }} fail.
          runbook: docs/kubernetes/runbook.md#npuservingerrors

      # A language model's request takes as long as its caller wants text, and a clip as its audio lasts.
      - alert: NPUServingSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, model, le) (
            rate(stc_serving_request_host_seconds_bucket{stage="total"}[5m])
          )) > 1 # latencySeconds
          unless on (namespace, model) stc_serving_kv_cache_blocks
          unless on (namespace, model) stc_serving_audio_seconds_total
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The 99th percentile of model {{ $labels.model }} is {{ humanizeDuration $value }}
            of host time.
          runbook: docs/kubernetes/runbook.md#npuservingslow

      - alert: NPUQueueFull
        expr: |
          sum by (namespace, model) (rate(stc_serving_requests_total{outcome="queue_full"}[2m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            A full queue keeps refusing requests
            {{ with $labels.model }}for model {{ . }}{{ else }}that reach no model{{ end }}.
          runbook: docs/kubernetes/runbook.md#npuqueuefull

  - name: stream-npu-generation
    rules:
      - alert: NPUFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, model, le) (
            rate(stc_serving_first_token_host_seconds_bucket[5m])
          )) > 10 # firstTokenSeconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The 95th percentile of model {{ $labels.model }}'s time to first token is
            {{ humanizeDuration $value }} of host time.
          runbook: docs/kubernetes/runbook.md#npufirsttokenslow

      # A full cache is in good use until sequences have to give up their blocks.
      - alert: NPUKVCacheFull
        expr: sum by (namespace, model) (rate(stc_serving_preemptions_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Model {{ $labels.model }} keeps preempting sequences, as its KV cache is full.
          runbook: docs/kubernetes/runbook.md#npukvcachefull
