# A small chat model on every node, for any OpenAI client. Apply it in the chart's namespace. The
# nodes must reach Hugging Face, and the chart must allow the source:
#
#     helm upgrade npu helm/stream-npu -n stream-npu --reset-then-reuse-values \
#         --set 'npuModels.allowedSources={builtin://,hf://HuggingFaceTB}'
#     kubectl apply -n stream-npu -f deploy/examples/npumodel-smollm.yaml
#     kubectl wait -n stream-npu --for=condition=Ready --timeout=5m npumodel/smollm
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: smollm
spec:
  source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  weights: int8
  kvCacheTokens: 8192
