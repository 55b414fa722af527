apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "hotseat.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
data:
  config.json: |
    {{- include "hotseat.config" . | nindent 4 }}
