apiVersion: v1
kind: ServiceAccount
metadata:
  name: inference-operator
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: inference-operator
rules:
  # ObjectRef writes with patch, never with update.
  - apiGroups: [serving.example.com]
    resources: [inferenceservices]
    verbs: [get, list, watch, patch]
  - apiGroups: [serving.example.com]
    resources: [inferenceservices/status]
    verbs: [patch]
  # For blockOwnerDeletion, on clusters that enforce it.
  - apiGroups: [serving.example.com]
    resources: [inferenceservices/finalizers]
    verbs: [update]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  # For kopf itself.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: inference-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: inference-operator
subjects:
  - kind: ServiceAccount
    name: inference-operator
    namespace: default
