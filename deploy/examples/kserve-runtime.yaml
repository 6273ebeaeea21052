# Lets KServe run ONNX models on the card.
#
# It needs KServe, with its resource definitions and its controller, and a model store. The test
# cluster has neither, so only the container's command is tested.
#
#     kubectl apply -f kserve-runtime.yaml
#     kubectl apply -f - <<END
#     apiVersion: serving.kserve.io/v1beta1
#     kind: InferenceService
#     metadata: {name: digits}
#     spec:
#       predictor:
#         model:
#           runtime: stream-npu
#           modelFormat: {name: onnx}
#           protocolVersion: v2
#           storageUri: s3://BUCKET/models
#     END
#
# `storageUri` is a model repository, here with digits/1/model.onnx in it. KServe routes to port
# 8080, which is HTTP. For gRPC, give the model `ports: [{name: h2c, containerPort: 9000}]`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: stream-npu
spec:
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: localhost/stream-npu:0.2.0
      args:
        - serve
        - --model-repository=/mnt/models
        - --host=*
        - --http-port=8080
        - --grpc-port=9000
      resources:
        requests: {cpu: "1", memory: 1Gi}
        limits: {cpu: "2", memory: 4Gi, stream.com/npu-shared: 1}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}
