# Text embeddings on every node, for any OpenAI client. Apply it in the chart's namespace. The nodes
# must reach Hugging Face, and the chart must allow the source:
#
#     helm upgrade npu helm/stream-npu -n stream-npu --reset-then-reuse-values \
#         --set 'npuModels.allowedSources={builtin://,hf://Xenova}'
#     kubectl apply -n stream-npu -f deploy/examples/npumodel-embeddings.yaml
#     kubectl wait -n stream-npu --for=condition=Ready --timeout=5m npumodel/embeddings
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: embeddings
spec:
  source: hf://Xenova/all-MiniLM-L6-v2
  # With this, files that do not allow the task are an error.
  task: embedding
  # This repository has no sentence-transformers files, which would say all three.
  pooling: mean
  normalise: true
  maxLength: 256
