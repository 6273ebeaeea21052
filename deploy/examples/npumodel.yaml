# The built-in classifier of handwritten digits, as an NPUModel. It needs no download.
#
#     kubectl apply -n stream-npu -f deploy/examples/npumodel.yaml
#     kubectl wait -n stream-npu --for=condition=Ready npumodel/handwriting
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: handwriting
spec:
  source: builtin://digits
  batching:
    maxBatchSize: 8
    maxDelayMicroseconds: 1000
