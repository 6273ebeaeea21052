# Classifies 360 handwritten digits on a whole card.
#
#     kubectl apply -f inference-job.yaml
#     kubectl wait --for condition=Complete job/inference
#     kubectl logs job/inference
apiVersion: batch/v1
kind: Job
metadata:
  name: inference
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: inference
          image: localhost/stream-npu:0.2.0
          args: [demo]
          resources:
            limits:
              stream.com/npu: 1
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
