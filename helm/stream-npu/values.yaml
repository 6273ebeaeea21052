# `make docs` generates docs/reference/values.md from the comment above each value.

image:
  # The image for every pod.
  repository: localhost/stream-npu
  # Defaults to the chart's `appVersion`.
  tag: ""
  # The image pull policy.
  pullPolicy: IfNotPresent
# Image pull secrets for every pod.
imagePullSecrets: []

# Selects the nodes that get cards.
nodeSelector: {}
# The affinity of the plugin and the exporter, which narrows those nodes further.
affinity: {}
# Tolerations for every pod.
tolerations: []
# The priority class of the plugin and the exporter. A `system-` class gets the quota that GKE requires.
priorityClassName: system-node-critical

# The domain of the extended resources and node labels.
resourcePrefix: stream.com
# The host folder for card state. Pods can only read it.
stateDir: /var/lib/stream-npu
# The host folder that pods with cards can write. On a tmpfs, what they write counts against their memory limits.
holdersDir: /dev/shm/stream-npu
kubelet:
  # The kubelet's device-plugin folder, which its `--root-dir` does not move.
  devicePluginDir: /var/lib/kubelet/device-plugins
  # The kubelet's pod-resources folder, which its `--root-dir` does move.
  podResourcesDir: /var/lib/kubelet/pod-resources
  # The kubelet's folder for DRA drivers, which its `--root-dir` also moves.
  pluginRegistryDir: /var/lib/kubelet/plugins_registry

plugin:
  # Each node's cards, at most 64, in groups by mode: `whole`, `cluster`, `shared` or `dra`.
  cards:
    - {count: 2, mode: whole}
    - {count: 1, mode: cluster}
    - {count: 1, mode: shared, replicas: 4}
  # Whether to `pack` a container's devices onto few cards or `spread` them over many.
  placement: pack
  # Any of `holdSeconds`, `eccThreshold`, `quarantineFailures`, `quarantineWindowSeconds` and `evictAfterSeconds`.
  health: {}
  # Other `cards`, `placement` or `health` by name, for nodes labelled `stream.com/card-config=NAME`.
  configs: {}
  # The plugin's CPU and memory. Probes and `kubectl exec` count towards them.
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 384Mi}
  # More flags for `stc plugin`.
  extraArgs: []
  # More environment variables.
  extraEnv: []
  # More volumes.
  extraVolumes: []
  # Where to mount them.
  extraVolumeMounts: []
  # Annotations for the pods.
  podAnnotations: {}
  # The pods' security context.
  podSecurityContext: {}
  # The container's security context, over a restricted one. The capabilities let it remove what pods leave.
  securityContext:
    runAsUser: 0
    runAsGroup: 0
    runAsNonRoot: false
    capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}

dra:
  # Run [the DRA driver](../kubernetes/dra.md), and install its DeviceClasses.
  enabled: false
  # How many cards with `mode: dra` each node gets for claims, unless `plugin.cards` has such a group.
  cards: 2
  # Without partitionable devices, how many of those are offered as NPC clusters: a number, or `half`.
  splitCards: half
  # The host folder where the container runtime reads CDI files.
  cdiDir: /var/run/cdi

exporter:
  # Run the metrics exporter.
  enabled: true
  # The exporter's CPU and memory.
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}
  # More flags for `stc exporter`.
  extraArgs: []
  # More environment variables.
  extraEnv: []
  # More volumes.
  extraVolumes: []
  # Where to mount them.
  extraVolumeMounts: []
  # Annotations for the pods.
  podAnnotations: {}
  # The pods' security context.
  podSecurityContext: {}
  # The container's security context, over a restricted one. `null` removes a field.
  securityContext: {runAsUser: 0, runAsGroup: 0, runAsNonRoot: false}

npuModels:
  # Install the NPUModel CRDs, and serve NPUModels.
  enabled: true
  # The prefixes that an NPUModel's source may have.
  allowedSources: ["builtin://"]
  # A Secret with credentials for those sources and for `serving.models`.
  credentialsSecret: ""
  # Extra PEM certificates to trust for `https://` sources.
  certificateAuthority: ""

controller:
  # How long a daemon may have no healthy NPC cluster before its pod is replaced. 0 disables this.
  replaceAfterSeconds: 60
  # The controller's CPU and memory.
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 512Mi}
  # The controller's affinity.
  affinity: {}
  # More flags for `stc controller`.
  extraArgs: []
  # More environment variables.
  extraEnv: []
  # More volumes.
  extraVolumes: []
  # Where to mount them.
  extraVolumeMounts: []
  # Annotations for the pods.
  podAnnotations: {}
  # The pods' security context.
  podSecurityContext: {}
  # The container's security context, over a restricted one. `null` removes a field.
  securityContext: {runAsUser: 65532, runAsGroup: 65532, runAsNonRoot: true}

serving:
  # Run the inference daemon.
  enabled: true
  # Sources that every daemon serves, such as `hf://Xenova/all-MiniLM-L6-v2`. May be empty if
  # NPUModels are enabled.
  models: [builtin://digits]
  devices:
    # How many devices each daemon requests.
    count: 1
    # Their mode, which must be one in `plugin.cards`, or `dra` for whole cards through a claim.
    mode: whole
  # The daemon's CPU and memory, on which its cards compute. It keeps within the memory limit.
  resources:
    requests: {cpu: 100m, memory: 1Gi}
    limits: {memory: 4Gi}
  # Clients must reconnect after this long, which rebalances them. 0 disables this.
  # A rollout fails no gRPC request if this, plus a tenth, is at most half of `drainSeconds`.
  maxConnectionAgeSeconds: 20
  # With `ClientIP` the Service sends all of a client's connections to one daemon, so that a sequence can outlive its connection.
  sessionAffinity: None
  # How long a terminating pod keeps accepting requests.
  shutdownDelaySeconds: 5
  # How long it then has to finish them.
  drainSeconds: 60
  # How many daemons a rollout replaces at once, or a percentage such as `10%`.
  maxUnavailable: 1
  # If not 0, so many new daemons start on spare cards before the old ones stop. Overrides `maxUnavailable`.
  maxSurge: 0
  # The priority class of the daemons and the controller. By default the chart's own, of 1,000,000.
  priorityClassName: ""
  cache:
    # The host folder for compiled models, which outlive the pod. If empty, they do not.
    hostPath: /var/lib/stream-npu-cache
    # The most that they may take.
    limitMiB: 8192
  # The size limit of `/tmp`, past which the kubelet evicts the pod. Downloads from the Hub stay
  # there for the pod's life.
  tmpSizeLimit: 20Gi
  tls:
    # A Secret with `tls.crt`, `tls.key` and `ca.crt`. Setting it turns TLS on.
    secret: ""
    # The name that peers verify in that certificate. Defaults to `RELEASE-serving.NAMESPACE.svc`.
    serverName: ""
    # Require client certificates signed by `ca.crt`.
    requireClientCertificate: false
  # A Secret whose key `tokens` lists the callers' bearer tokens, one per line. By default
  # `RELEASE-serving-tokens`, with one generated token.
  tokenSecret: ""
  # Require no token, so that any pod can call the daemons.
  allowAnonymous: false
  networkPolicy:
    # Restrict ingress to the daemons themselves, `clients` and `scrapers`.
    enabled: false
    # NetworkPolicy peers that may use gRPC and HTTP. The default is the release's namespace.
    clients: [{podSelector: {}}]
    # NetworkPolicy peers that may read metrics. The default is every pod.
    scrapers: [{namespaceSelector: {}}]
  # The daemons' affinity.
  affinity: {}
  # More flags for `stc serve`.
  extraArgs: []
  # More environment variables.
  extraEnv: []
  # More volumes.
  extraVolumes: []
  # Where to mount them.
  extraVolumeMounts: []
  # Annotations for the pods.
  podAnnotations: {}
  # The pods' security context.
  podSecurityContext: {}
  # The container's security context, over a restricted one. `null` removes a field.
  securityContext: {runAsUser: 65532, runAsGroup: 65532, runAsNonRoot: true}

monitoring:
  # Add the annotations `prometheus.io/scrape` and `prometheus.io/port` to the pods.
  scrapeAnnotations: true
  # Export language models' metrics under vLLM's names too, for its dashboards and the endpoint picker.
  vllmMetrics: false
  serviceMonitor:
    # Create a ServiceMonitor for the Prometheus Operator.
    enabled: false
    # The labels by which your Prometheus selects monitors.
    labels: {}
  prometheusRule:
    # Create a PrometheusRule with the alerts.
    enabled: false
    # The labels by which your Prometheus selects rules.
    labels: {}
    # Alert when more than this fraction of a model's requests fail.
    errorRatio: 0.05
    # Alert when a model's p99 latency exceeds this. Must be under 60.
    latencySeconds: 1
    # Alert when a language model's p95 time to first token exceeds this.
    firstTokenSeconds: 10
  dashboards:
    # Create a ConfigMap for each Grafana dashboard.
    enabled: true
    # The labels by which Grafana's sidecar finds them.
    labels: {grafana_dashboard: "1"}
