{{- if and .Values.serving.enabled .Values.npuModels.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: npumodelreports.stream.com
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: stream.com
  scope: Namespaced
  names: {kind: NPUModelReport, plural: npumodelreports, singular: npumodelreport}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .report.node}
        - {name: Healthy, type: boolean, jsonPath: .report.healthy}
        - {name: Ready, type: boolean, jsonPath: .report.ready}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What one inference daemon says of itself. Its fields may change with any release.
          type: object
          required: [report]
          properties:
            report:
              type: object
              required: [podUid, node, host, grpcPort, httpPort, healthy, ready, models]
              properties:
                podUid: {type: string}
                node: {type: string}
                host: {type: string}
                grpcPort: {type: integer}
                httpPort: {type: integer}
                healthy: {type: boolean, description: Whether it has a healthy NPC cluster.}
                ready: {type: boolean, description: Whether it wants traffic.}
                waitingFor:
                  description: A few of the models that keep a new daemon from being ready.
                  type: array
                  items: {type: string}
                models:
                  type: object
                  x-kubernetes-map-type: atomic # Or managedFields would list every key again.
                  additionalProperties:
                    type: object
                    required: [uid, generation, phase]
                    properties:
                      uid: {type: string}
                      generation: {type: integer}
                      phase: {type: string, enum: [Loading, Ready, Failed, Leaving]}
                      servingGeneration: {type: integer}
                      message: {type: string, maxLength: 400}
{{- end }}
