# Inference servers that an autoscaler adds while requests queue, each on a share of a card.
#
#     kubectl apply -f autoscaled-deployment.yaml
#     kubectl get hpa autoscaled-digits --watch
#
# The autoscaler needs the custom metrics API, which the test cluster lacks: there it keeps one
# replica and reports FailedGetPodsMetric. Have Prometheus scrape these pods, with the labels
# `namespace` and `pod`, and install prometheus-adapter with this rule:
#
#     - seriesQuery: 'stc_serving_queued_requests{namespace!="",pod!=""}'
#       resources:
#         overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
#       metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
apiVersion: apps/v1
kind: Deployment
metadata:
  name: autoscaled-digits
spec:
  selector:
    matchLabels: {app: autoscaled-digits}
  template:
    metadata:
      labels: {app: autoscaled-digits}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      containers:
        - name: server
          image: localhost/stream-npu:0.2.0
          args:
            - serve
            - builtin://digits
            - --host=*
            - --max-connection-age=30 # Or clients would stay with the first replica.
            - --shutdown-delay=5 # Until every node has stopped routing to a replica that leaves.
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {stream.com/npu-shared: 1}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: autoscaled-digits
spec:
  selector: {app: autoscaled-digits}
  ports:
    - {name: grpc, port: 8001}
    - {name: http, port: 8000}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: autoscaled-digits
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: autoscaled-digits}
  minReplicas: 1
  maxReplicas: 4 # One node's shares, with the chart's default cards.
  metrics:
    - type: Pods
      pods:
        metric: {name: stc_serving_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
