apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.serving.example.com
spec:
  group: serving.example.com
  scope: Namespaced
  names:
    kind: InferenceService
    plural: inferenceservices
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [image]
              properties:
                image: {type: string, minLength: 1}
                replicas: {type: integer, minimum: 0, default: 1}
            status:
              type: object
              properties:
                phase:
                  type: string
                  enum: [Creating, Progressing, Ready, Stopped]
