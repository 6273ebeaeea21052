# Serves a model on two NPC clusters of one card. The chart needs `dra.enabled=true`.
#
#     kubectl apply -f dra-npc-clusters.yaml
#     kubectl rollout status deployment/half-a-card
#     kubectl exec deployment/half-a-card -- stc smi
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-npc-clusters
spec:
  spec:
    devices:
      requests:
        - name: npc-clusters
          exactly: {deviceClassName: npu-cluster.stream.com, count: 2}
      constraints:
        - matchAttribute: npu.stream.com/card
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: half-a-card
spec:
  selector:
    matchLabels: {app: half-a-card}
  template:
    metadata:
      labels: {app: half-a-card}
    spec:
      resourceClaims:
        - {name: npu, resourceClaimTemplateName: two-npc-clusters}
      containers:
        - name: serving
          image: localhost/stream-npu:0.2.0
          args: [serve, builtin://digits]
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
