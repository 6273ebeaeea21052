# Runs a model on one NPC cluster, a quarter of a card. The table in its log shows that cluster alone.
#
#     kubectl apply -f npc-cluster-pod.yaml
#     kubectl logs --follow npc-cluster
apiVersion: v1
kind: Pod
metadata:
  name: npc-cluster
spec:
  restartPolicy: Never
  containers:
    - name: inference
      image: localhost/stream-npu:0.2.0
      args: [demo]
      resources:
        limits:
          stream.com/npu-cluster: 1
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
