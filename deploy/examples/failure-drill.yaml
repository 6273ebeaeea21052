# Keeps a card busy and reports every second, so that you can break the card and watch.
# docs/kubernetes/faults.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drill
spec:
  selector:
    matchLabels: {app: drill}
  template:
    metadata:
      labels: {app: drill}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: drill
          image: localhost/stream-npu:0.2.0
          command:
            - python
            - -c
            - |
              import time

              import numpy as np
              import onnx.parser

              import npu

              session = npu.InferenceSession(onnx.parser.parse_model("""
                  <ir_version: 8, opset_import: ["": 17]>
                  square (float[512, 512] x) => (float[512, 512] y) { y = MatMul(x, x) }
              """))
              x = np.random.randint(2, size=(512, 512)).astype(np.float32)  # Exact in FP16.
              expected = x @ x
              while True:
                  report_at, runs = time.monotonic() + 1, 0
                  try:
                      while time.monotonic() < report_at:
                          (y,) = session.run(None, {"x": x})
                          runs += 1
                      print(f"{'ok' if np.array_equal(y, expected) else 'wrong'}: {runs} products")
                  except npu.CardFaultError as error:
                      print(f"fault: {error}")
                      time.sleep(1)
          resources:
            requests:
              cpu: 100m
            limits:
              cpu: 500m
              stream.com/npu: 1
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
