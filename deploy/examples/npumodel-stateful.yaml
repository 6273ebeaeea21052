# Silero VAD, with each caller's state kept on the card. Put silero_vad.onnx, from the package
# silero-vad, in a bucket that npuModels.allowedSources allows, and name it as the source:
#
#     kubectl apply -n stream-npu -f deploy/examples/npumodel-stateful.yaml
#
# Send each sequence on one gRPC stream, or see docs/serving/sequences.md.
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: silero
spec:
  source: s3://models/silero_vad.onnx
  config:
    input:
      - {name: input, data_type: TYPE_FP32, dims: [1, 576]}
      - {name: sr, data_type: TYPE_INT64, dims: [1]}
    output: [{name: output, data_type: TYPE_FP32, dims: [1, 1]}]
    sequence_batching:
      max_sequence_idle_microseconds: 60000000
      state:
        - {input_name: state, output_name: stateN, data_type: TYPE_FP32, dims: [2, 1, 128]}
