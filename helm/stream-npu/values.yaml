# docs/kubernetes/chart.md describes each value.

image:
  repository: localhost/stream-npu
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nodeSelector: {}
tolerations: []
priorityClassName: system-node-critical

resourcePrefix: stream.com
stateDir: /var/lib/stream-npu
kubelet:
  devicePluginDir: /var/lib/kubelet/device-plugins
  podResourcesDir: /var/lib/kubelet/pod-resources

plugin:
  cards:
    - {count: 2, mode: whole}
    - {count: 1, mode: cluster}
    - {count: 1, mode: shared, replicas: 4}
  placement: pack
  health: {}
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 384Mi}

exporter:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}

npuModels:
  enabled: true
  allowedSources: ["builtin://"]
  credentialsSecret: ""
  certificateAuthority: ""

controller:
  replaceAfterSeconds: 60
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 512Mi}

serving:
  enabled: true
  models: [builtin://digits]
  devices: {count: 1, mode: whole}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 4Gi}
  maxConnectionAgeSeconds: 120
  shutdownDelaySeconds: 5
  drainSeconds: 60
  maxUnavailable: 1
  tls:
    secret: ""
    serverName: ""
    requireClientCertificate: false
  tokenSecret: ""
  networkPolicy:
    enabled: false
    clients: [{podSelector: {}}]
    scrapers: [{namespaceSelector: {}}]

monitoring:
  scrapeAnnotations: true
  serviceMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    errorRatio: 0.05
    latencySeconds: 1
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
