apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "hotseat.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "hotseat.name" . }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
rules:
  - apiGroups: [hotseat.dev]
    resources: [modelservers]
    verbs: [get, list, watch]
  - apiGroups: [hotseat.dev]
    resources: [modelservers/status]
    verbs: [update]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch, delete]
  # A pod learns which model to serve from an annotation.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # No pod is given up for one whose claim does not exist.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "hotseat.name" . }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "hotseat.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "hotseat.name" . }}
    namespace: {{ .Release.Namespace }}
