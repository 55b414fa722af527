apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "hotseat.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
{{- $role := empty .Values.namespaces | ternary "ClusterRole" "Role" }}
{{- range $namespace := .Values.namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: {{ include "hotseat.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "hotseat.labels" $ | nindent 4 }}
rules:
  - apiGroups: [hotseat.dev]
    resources: [modelservers]
    verbs: [get, list, watch]
  - apiGroups: [hotseat.dev]
    resources: [modelservers/status]
    verbs: [update]
  # A router's Deployment, PodDisruptionBudget and Service are deleted when the spec no longer calls for it.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch, delete]
  # A pod learns which model to serve from an annotation, as a router learns its pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # The operator checks that a new pod's PVCs exist before it removes an old pod.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Only an Event tells that a pod's Secret is missing, since the operator may not read Secrets.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: {{ include "hotseat.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "hotseat.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ include "hotseat.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "hotseat.name" $ }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
