# Keeps a card busy and reports every second, so that you can break the card and watch.
# docs/kubernetes.md has the steps.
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
          image: localhost/stream-npu:0.1.0
          command:
            - python
            - -c
            - |
              import time

              import numpy as np

              import npu
              from serving.digits import HELD_OUT_PATH, MODEL_PATH

              session = npu.InferenceSession(MODEL_PATH)
              digits = dict(np.load(HELD_OUT_PATH))
              while True:
                  report_at = time.monotonic() + 1
                  try:
                      while time.monotonic() < report_at:
                          (logits,) = session.run(None, {"image": digits["images"]})
                      print(f"ok: {sum(logits.argmax(1) == digits['labels'])} of 360 digits right")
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
