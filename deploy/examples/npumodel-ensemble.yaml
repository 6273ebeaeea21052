# From text to a sentence embedding, as an ensemble of a tokeniser, MiniLM and pooling. Apply it in
# the chart's namespace. The nodes must reach Hugging Face, and the chart must allow the source:
#
#     helm upgrade npu helm/stream-npu -n stream-npu --reset-then-reuse-values \
#         --set 'npuModels.allowedSources={builtin://,hf://Xenova}'
#     kubectl apply -n stream-npu -f deploy/examples/npumodel-ensemble.yaml
#     kubectl wait -n stream-npu --for=condition=Ready --timeout=5m npumodel/embed
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: embed
spec:
  config:
    platform: ensemble
    max_batch_size: 8
    input: [{name: text, data_type: TYPE_STRING, dims: [1]}]
    output: [{name: embedding, data_type: TYPE_FP32, dims: [384]}]
    ensemble_scheduling:
      step:
        - model_name: embed-tokeniser
          input_map: {text: text}
          output_map: {input_ids: ids, attention_mask: mask, token_type_ids: types}
        - model_name: embed-encoder
          input_map: {input_ids: ids, attention_mask: mask, token_type_ids: types}
          output_map: {last_hidden_state: hidden}
        - model_name: embed-pooling
          input_map: {hidden: hidden, mask: mask}
          output_map: {vector: embedding}
---
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: embed-tokeniser
spec:
  source: hf://Xenova/all-MiniLM-L6-v2
  config:
    backend: tokeniser
    max_batch_size: 8
    input: [{name: text, data_type: TYPE_STRING, dims: [1]}]
    output:
      - {name: input_ids, data_type: TYPE_INT64, dims: [-1]}
      - {name: attention_mask, data_type: TYPE_INT64, dims: [-1]}
      - {name: token_type_ids, data_type: TYPE_INT64, dims: [-1]}
---
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: embed-encoder
spec:
  source: hf://Xenova/all-MiniLM-L6-v2
  task: none
---
apiVersion: stream.com/v1alpha1
kind: NPUModel
metadata:
  name: embed-pooling
spec:
  pooling: mean
  normalise: true
  config:
    backend: pooling
    max_batch_size: 8
    input:
      - {name: hidden, data_type: TYPE_FP32, dims: [-1, 384]}
      - {name: mask, data_type: TYPE_INT64, dims: [-1]}
    output: [{name: vector, data_type: TYPE_FP32, dims: [384]}]
