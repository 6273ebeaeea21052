# MiniLM sentence embeddings on every node. Apply it in the chart's namespace. The nodes must reach
# Hugging Face, and the chart must allow the source:
#
#     helm upgrade npu helm/stream-npu -n stream-npu --reset-then-reuse-values \
#         --set 'npuModels.allowedSources={builtin://,hf://Xenova}'
#     kubectl apply -n stream-npu -f deploy/examples/npumodel-minilm.yaml
#     kubectl wait -n stream-npu --for=condition=Ready --timeout=5m npumodel/minilm
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: minilm
spec:
  source: hf://Xenova/all-MiniLM-L6-v2
  batching:
    maxBatchSize: 8
    maxDelayMicroseconds: 1000
  warmupShapes:
    - {input_ids: [1, 128], attention_mask: [1, 128], token_type_ids: [1, 128]}
