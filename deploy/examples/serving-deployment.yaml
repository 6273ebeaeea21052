# Two inference servers behind a Service, each on a share of a card.
#
#     kubectl apply -f serving-deployment.yaml
#     kubectl rollout status deployment/digits
#     kubectl port-forward service/digits 8001
apiVersion: apps/v1
kind: Deployment
metadata:
  name: digits
spec:
  replicas: 2
  selector:
    matchLabels: {app: digits}
  template:
    metadata:
      labels: {app: digits}
    spec:
      containers:
        - name: server
          image: localhost/stream-npu:0.2.0
          args: [serve, "builtin://digits", "--host=*"]
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            limits:
              stream.com/npu-shared: 1
          # This takes a pod out of the Service as soon as its card fails, long before its eviction.
          readinessProbe:
            grpc: {port: 8001}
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
  name: digits
spec:
  selector: {app: digits}
  ports:
    - {name: grpc, port: 8001}
