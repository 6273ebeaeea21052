# For `promtool test rules`. A check without `exp_alerts` expects silence. Samples are a minute
# apart, the longest interval that the alerts are meant for, unless a case says otherwise.
rule_files: [../../helm/stream-npu/alerts.yaml]
evaluation_interval: 10s

tests:
  - name: a card fails and recovers, and another only blinks
    interval: 10s
    input_series:
      - {series: 'stc_npu_healthy{node="a", card="0"}', values: 1 0 0 0 1}
      - {series: 'stc_npu_healthy{node="a", card="1"}', values: 1 1 0 1 1}
      - {series: 'stc_npu_healthy{node="b", card="0"}', values: 1 1 1 1 1}
    alert_rule_test:
      - {eval_time: 10s, alertname: NPUCardUnhealthy}
      - eval_time: 20s
        alertname: NPUCardUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, node: a, card: "0"}
            exp_annotations:
              summary: Card 0 of node a has a dead NPC cluster.
              runbook: docs/kubernetes/runbook.md#npucardunhealthy
      - {eval_time: 40s, alertname: NPUCardUnhealthy}

  - name: a pod is named once until it is evicted, and those on healthy NPC clusters never
    interval: 10s
    input_series:
      - {series: 'stc_npu_cluster_healthy{node="a", card="0", npc_cluster="0"}', values: 1 0x4}
      - {series: 'stc_npu_cluster_healthy{node="a", card="0", npc_cluster="1"}', values: 1 0x4}
      - {series: 'stc_npu_cluster_healthy{node="a", card="0", npc_cluster="2"}', values: 1x5}
      - {series: 'stc_npu_cluster_healthy{node="b", card="0", npc_cluster="0"}', values: 1x5}
      - series: 'stc_npu_allocation_info{node="a", card="0", npc_cluster="0", holder_namespace="team", holder_pod="web"}'
        values: 1 1 1 stale
      - series: 'stc_npu_allocation_info{node="a", card="0", npc_cluster="1", holder_namespace="team", holder_pod="web"}'
        values: 1 1 1 stale
      - series: 'stc_npu_allocation_info{node="a", card="0", npc_cluster="2", holder_namespace="team", holder_pod="beside"}'
        values: 1x5
      - series: 'stc_npu_allocation_info{node="b", card="0", npc_cluster="0", holder_namespace="team", holder_pod="elsewhere"}'
        values: 1x5
    alert_rule_test:
      - {eval_time: 10s, alertname: NPUPodOnDeadCard}
      - eval_time: 20s
        alertname: NPUPodOnDeadCard
        exp_alerts:
          - exp_labels: {severity: warning, node: a, card: "0", holder_namespace: team, holder_pod: web}
            exp_annotations:
              summary: Pod team/web has a dead NPC cluster of card 0 on node a.
              runbook: docs/kubernetes/runbook.md#npupodondeadcard
      - {eval_time: 30s, alertname: NPUPodOnDeadCard}

  - name: one plugin stays away, and another is only upgraded
    interval: 1m
    input_series:
      - {series: 'stc_npu_plugin_up{node="a"}', values: 1 0 0 0 1}
      - {series: 'stc_npu_plugin_up{node="b"}', values: 1 1 1 0 1}
    alert_rule_test:
      - eval_time: 3m
        alertname: NPUPluginMissing
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: No device plugin offers the cards of node a.
              runbook: docs/kubernetes/runbook.md#npupluginmissing
      - {eval_time: 4m, alertname: NPUPluginMissing}

  - name: one of our pods cannot be scraped, nor can a stranger
    interval: 1m
    input_series:
      - {series: 'up{app_kubernetes_io_name="stream-npu", namespace="n", pod="a"}', values: 0+0x5 1}
      - {series: 'up{app_kubernetes_io_name="other", namespace="n", pod="b"}', values: 0+0x6}
    alert_rule_test:
      - eval_time: 5m
        alertname: NPUMetricsMissing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pod: a}
            exp_annotations:
              summary: Pod a cannot be scraped, so its other alerts cannot fire.
              runbook: docs/kubernetes/runbook.md#npumetricsmissing
      - {eval_time: 6m, alertname: NPUMetricsMissing}

  - name: no daemon has loaded an NPUModel, until one does
    interval: 1m
    input_series:
      - {series: 'stc_controller_model_desired_nodes{model="m"}', values: 2+0x7}
      - {series: 'stc_controller_model_ready_nodes{model="m"}', values: 0 0 0 1 1 1 2}
      - {series: 'stc_serving_model_ready{model="m", node="a"}', values: _ _ _ 1 1 1 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: NPUModelUnavailable}
      - eval_time: 2m
        alertname: NPUModelUnavailable
        exp_alerts: &unavailable
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: No node has model m ready.
              runbook: docs/kubernetes/runbook.md#npumodelunavailable
      - {eval_time: 3m, alertname: NPUModelUnavailable}
      - eval_time: 5m
        alertname: NPUModelUnready
        exp_alerts: &unready
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Model m is not ready on 1 of its nodes.
              runbook: docs/kubernetes/runbook.md#npumodelunready
      - {eval_time: 6m, alertname: NPUModelUnready}

  - name: an NPUModel's selector matches no node
    interval: 1m
    input_series:
      - {series: 'stc_controller_model_desired_nodes{model="m"}', values: 0+0x2}
      - {series: 'stc_controller_model_ready_nodes{model="m"}', values: 0+0x2}
    alert_rule_test:
      - {eval_time: 2m, alertname: NPUModelUnavailable, exp_alerts: *unavailable}

  - name: an edit is broken, and the old model serves on
    interval: 1m
    input_series:
      - {series: 'stc_controller_model_desired_nodes{model="m"}', values: 1+0x5}
      - {series: 'stc_controller_model_ready_nodes{model="m"}', values: 0+0x5}
      - {series: 'stc_serving_model_ready{model="m", node="a"}', values: 1+0x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: NPUModelUnavailable}
      - {eval_time: 5m, alertname: NPUModelUnready, exp_alerts: *unready}

  - name: with no controller, one daemon turns unready and then the other
    interval: 1m
    input_series:
      - {series: 'stc_serving_model_ready{model="m", node="a"}', values: 0+0x8}
      - {series: 'stc_serving_model_ready{model="m", node="b"}', values: 1+0x5 0 0 0}
    alert_rule_test:
      - {eval_time: 5m, alertname: NPUModelUnavailable}
      - {eval_time: 5m, alertname: NPUModelUnready, exp_alerts: *unready}
      - {eval_time: 8m, alertname: NPUModelUnavailable, exp_alerts: *unavailable}

  - name: a tenth of a model's requests fail, and then none
    interval: 1m
    input_series:
      - {series: 'stc_serving_requests_total{model="m", outcome="ok"}', values: 0+90x20}
      - {series: 'stc_serving_requests_total{model="m", outcome="device_error"}', values: 0+10x10 100+0x9}
    alert_rule_test:
      - eval_time: 10m
        alertname: NPUServingErrors
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: 10% of the requests for model m fail.
              runbook: docs/kubernetes/runbook.md#npuservingerrors
      - {eval_time: 15m, alertname: NPUServingErrors}

  - name: callers' mistakes, draining, few errors, a lone error and idleness are all well
    interval: 1m
    input_series:
      - {series: 'stc_serving_requests_total{model="a", outcome="invalid_input"}', values: 0+50x10}
      - {series: 'stc_serving_requests_total{model="a", outcome="shutting_down"}', values: 0+50x10}
      - {series: 'stc_serving_requests_total{model="b", outcome="ok"}', values: 0+96x10}
      - {series: 'stc_serving_requests_total{model="b", outcome="internal_error"}', values: 0+4x10}
      - {series: 'stc_serving_requests_total{model="c", outcome="internal_error"}', values: 0+0x4 1+0x5}
      - {series: 'stc_serving_requests_total{model="d", outcome="internal_error"}', values: 7+0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NPUServingErrors}
      - {eval_time: 10m, alertname: NPUServingErrors}

  - name: one model is slow for a while, one is quick and one is idle
    interval: 1m
    input_series:
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="1.0"}', values: 0+98x10 1080+100x9}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="2.5"}', values: 0+100x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+100x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="quick", stage="total", le="1.0"}', values: 0+100x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="quick", stage="total", le="+Inf"}', values: 0+100x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="idle", stage="total", le="1.0"}', values: 0+0x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="idle", stage="total", le="+Inf"}', values: 9+0x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: NPUServingSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: The 99th percentile of model m is 1.75s of host time.
              runbook: docs/kubernetes/runbook.md#npuservingslow
      - {eval_time: 15m, alertname: NPUServingSlow}

  - name: one queue stays full for a while, and another overflows once
    interval: 1m
    input_series:
      - {series: 'stc_serving_requests_total{model="m", outcome="queue_full"}', values: 0+5x4 20+0x3}
      - {series: 'stc_serving_requests_total{model="once", outcome="queue_full"}', values: 0 0 0 9+0x5}
    alert_rule_test:
      - eval_time: 4m
        alertname: NPUQueueFull
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: A full queue keeps refusing requests for model m.
              runbook: docs/kubernetes/runbook.md#npuqueuefull
      - {eval_time: 7m, alertname: NPUQueueFull}

  - name: requests are refused before they reach a model
    interval: 1m
    input_series:
      - {series: 'stc_serving_requests_total{outcome="queue_full"}', values: 0+5x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: NPUQueueFull
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A full queue keeps refusing requests that reach no model.
              runbook: docs/kubernetes/runbook.md#npuqueuefull
      - eval_time: 10m
        alertname: NPUServingErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 100% of the requests that reach no model fail.
              runbook: docs/kubernetes/runbook.md#npuservingerrors

  - name: a long clip is not slow
    interval: 1m
    input_series:
      - {series: 'stc_serving_audio_seconds_total{model="m"}', values: 0+600x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="1.0"}', values: 0+0x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="25.0"}', values: 0+10x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+10x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: NPUServingSlow}

  - name: a language model's long answers are not slow, but its late first tokens are
    interval: 1m
    input_series:
      - {series: 'stc_serving_kv_cache_blocks{model="m"}', values: 64+0x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="1.0"}', values: 0+0x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="25.0"}', values: 0+100x20}
      - {series: 'stc_serving_request_host_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+100x20}
      - {series: 'stc_serving_first_token_host_seconds_bucket{model="m", le="10.0"}', values: 0+75x10 850+100x9}
      - {series: 'stc_serving_first_token_host_seconds_bucket{model="m", le="20.0"}', values: 0+100x20}
      - {series: 'stc_serving_first_token_host_seconds_bucket{model="m", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: NPUServingSlow}
      - eval_time: 10m
        alertname: NPUFirstTokenSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: The 95th percentile of model m's time to first token is 18s of host time.
              runbook: docs/kubernetes/runbook.md#npufirsttokenslow
      - {eval_time: 15m, alertname: NPUFirstTokenSlow}

  - name: one KV cache stays too small for a while, and another is so once
    interval: 1m
    input_series:
      - {series: 'stc_serving_preemptions_total{model="m"}', values: 0+5x12 60+0x7}
      - {series: 'stc_serving_preemptions_total{model="once"}', values: 0 0 0 9+0x17}
    alert_rule_test:
      - eval_time: 12m
        alertname: NPUKVCacheFull
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Model m keeps preempting sequences, as its KV cache is full.
              runbook: docs/kubernetes/runbook.md#npukvcachefull
      - {eval_time: 18m, alertname: NPUKVCacheFull}
