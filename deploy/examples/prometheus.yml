# Prometheus without the Operator. This is its configuration, not a manifest. Put beside it:
#
#   alerts.yaml   the chart's rule file, helm/stream-npu/alerts.yaml
#   kubeconfig    an account that may list and watch pods; in a pod, delete `kubeconfig_file` instead
#
# and run `prometheus --config.file=prometheus.yml` where it can reach the pods' addresses.
# Debian 12's build of Prometheus has no Kubernetes discovery, and refuses this file.

# Short enough to watch a failure drill. The alerts also work with intervals of up to a minute.
global:
  scrape_interval: 5s
  evaluation_interval: 2s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: stream-npu
    kubernetes_sd_configs:
      - role: pod
        kubeconfig_file: kubeconfig
        selectors:
          - {role: pod, label: app.kubernetes.io/name=stream-npu, field: status.phase=Running}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape]
        regex: "true"
        action: keep
      - source_labels: [__address__, __meta_kubernetes_pod_annotation_prometheus_io_port]
        regex: (.+):\d+;(\d+)
        replacement: $1:$2
        target_label: __address__
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name]
        target_label: app_kubernetes_io_name
