# Classifies 360 handwritten digits on a claimed card. The chart needs `dra.enabled=true`.
#
#     kubectl apply -f dra-job.yaml
#     kubectl wait --for condition=Complete job/dra-inference
#     kubectl logs job/dra-inference
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-card
spec:
  spec:
    devices:
      requests:
        - name: card
          exactly: {deviceClassName: npu.stream.com}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dra-inference
spec:
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: npu, resourceClaimTemplateName: one-card}
      containers:
        - name: inference
          image: localhost/stream-npu:0.2.0
          args: [demo]
          env:
            # With any image, this makes a runtime without CDI an error, and not the embedded card.
            - {name: STC_STATE_DIR, value: /var/lib/stream-npu}
          resources:
            claims: [{name: npu}]
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
