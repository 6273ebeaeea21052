{{- if and .Values.serving.enabled .Values.npuModels.enabled }}
# A template, because helm never upgrades what is in crds/.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: npumodels.stream.com
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: stream.com
  scope: Namespaced
  names: {kind: NPUModel, plural: npumodels, singular: npumodel}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: integer, jsonPath: .status.readyNodes}
        - {name: Desired, type: integer, jsonPath: .status.desiredNodes}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: A model that the inference daemons serve under this object's name, as version 1.
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 63} # It becomes part of a label.
            spec:
              type: object
              x-kubernetes-validations:
                - rule: has(self.source) || has(self.config)
                  message: source is required, unless config describes an ensemble or a built-in backend
                - rule: "!has(self.config) || !has(self.batching) && !has(self.warmupShapes)"
                  message: with a config, give the batching and the warm-up in that
              properties:
                config:
                  description: A config.pbtxt in JSON's form, for an ensemble, a built-in backend, sequence batching or labels. The daemons check it.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                files:
                  description: The text of each file that the config names, such as a label_filename.
                  type: object
                  maxProperties: 16
                  additionalProperties: {type: string, maxLength: 262144}
                source:
                  description: An hf://OWNER/REPO[@REVISION], https:// or s3:// address, builtin://digits, or a path in the daemon's pod. The operator must have allowed it.
                  type: string
                  maxLength: 4096
                  x-kubernetes-validations:
                    - rule: self.matches('^(builtin://digits|(hf|s3|https)://[^/]+/[^/].*|/.+)$')
                      message: expected hf://OWNER/REPO[@REVISION], https://HOST/FILE, s3://BUCKET/FILE, builtin://digits or an absolute path
                    - rule: "!self.matches('^https://[^/]*@')"
                      message: credentials belong in the operator's Secret, not in the address
                    - rule: "!self.matches('/[.][.](/|$)')"
                      message: must not contain ".."
                    - rule: "!self.contains('#sha256=')"
                      message: give the checksum as spec.sha256
                sha256:
                  description: The checksum that the model must have, external data included, as `stc inspect MODEL --sha256` prints it.
                  type: string
                  pattern: ^[0-9a-fA-F]{64}$
                precision:
                  description: By default fp32, which converts nothing, or a .stcm file's own. fp16 converts to half precision. int8 is for a .stcm file that was compiled so.
                  type: string
                  enum: [fp16, fp32, int8]
                weights:
                  description: Quantise a language model's weights, which is lossy. By default they stay as stored.
                  type: string
                  enum: [int8, int4]
                kvCacheTokens:
                  description: How many tokens a language model's KV cache holds on each NPC cluster, for all its sequences together.
                  type: integer
                  minimum: 1
                  maximum: 2147483647
                task:
                  description: What the model does beside its raw tensors. By default its own files decide, and none turns that off.
                  type: string
                  enum: [embedding, reranking, text-classification, image-classification, transcription, none]
                pooling:
                  description: How an embedding model makes one vector of its tokens'. By default as its sentence-transformers files say.
                  type: string
                  enum: [mean, cls, max, mean_sqrt_len_tokens, weightedmean, lasttoken]
                normalise:
                  description: Whether embeddings are scaled to a length of 1. By default as the model's sentence-transformers files say.
                  type: boolean
                maxLength:
                  description: The most tokens in one input of a text task. By default as the model's files say.
                  type: integer
                  minimum: 1
                  maximum: 2147483647
                keepFp32:
                  description: Names of nodes to keep in FP32, as `stc hpaa --fix` lists them.
                  type: array
                  maxItems: 4096
                  items: {type: string, maxLength: 4096}
                strictFp16:
                  description: Refuse a request that overflows FP16, instead of repeating it in FP32.
                  type: boolean
                clusters:
                  description: How many NPC clusters a run takes, 1 by default. They share its batch or, if the model is too large for one, its layers.
                  type: integer
                  minimum: 1
                  maximum: 9999
                batching:
                  description: How requests are joined.
                  type: object
                  properties:
                    maxBatchSize:
                      description: The most rows in a request or a batch. 0 means that the model has no batch axis.
                      type: integer
                      minimum: 0
                      maximum: 65536
                    maxDelayMicroseconds:
                      description: How long a request may wait for others to join it.
                      type: integer
                      minimum: 0
                      maximum: 60000000
                    preferredBatchSizes:
                      description: The sizes that requests are joined to. By default, powers of two.
                      type: array
                      maxItems: 16
                      x-kubernetes-list-type: set
                      items: {type: integer, minimum: 1}
                  x-kubernetes-validations:
                    - rule: "!has(self.preferredBatchSizes) || has(self.maxBatchSize) && self.preferredBatchSizes.all(size, size <= self.maxBatchSize)"
                      message: preferredBatchSizes needs a maxBatchSize that none of them exceeds
                warmupShapes:
                  description: Shapes to compile for before the model is ready. Each item has every input's shape, batch axis included.
                  type: array
                  maxItems: 32
                  items:
                    type: object
                    minProperties: 1
                    maxProperties: 64
                    additionalProperties:
                      type: array
                      maxItems: 16
                      items: {type: integer, minimum: 1, maximum: 2147483647}
                nodeSelector:
                  description: The labels that a node must have to hold the model.
                  type: object
                  maxProperties: 32
                  additionalProperties:
                    type: string
                    maxLength: 63
                    pattern: ^([A-Za-z0-9]([-\w.]*[A-Za-z0-9])?)?$
            status:
              type: object
              properties:
                observedGeneration: {type: integer, description: The generation that this status is about.}
                desiredNodes: {type: integer, description: Ready nodes that should run the daemon and match the selector.}
                readyNodes: {type: integer, description: Those of them that serve this generation.}
                firstServedTime:
                  description: When a daemon first served any generation. From then on, a new daemon on a selected node is not ready without the model.
                  type: string
                  format: date-time
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
                failures:
                  description: A few of the nodes that are not ready, and why.
                  type: array
                  items:
                    type: object
                    properties:
                      node: {type: string}
                      reason: {type: string}
                      message: {type: string}
{{- end }}
