# Sends 360 handwritten digits to the daemons of the release `npu`, with their bearer token.
#
#     kubectl apply -n stream-npu -f client-job.yaml
#     kubectl wait -n stream-npu --for condition=Complete job/client
#     kubectl logs -n stream-npu job/client
#
# In another namespace, copy the Secret there and use the address npu-serving.stream-npu.svc:8001.
apiVersion: batch/v1
kind: Job
metadata:
  name: client
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: client
          image: localhost/stream-npu:0.2.0
          args: [demo, --server, "npu-serving:8001", --token-file, /etc/npu/tokens]
          volumeMounts:
            - {name: tokens, mountPath: /etc/npu, readOnly: true}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tokens, secret: {secretName: npu-serving-tokens}}
