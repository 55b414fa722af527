{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hotseat.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (include "hotseat.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "hotseat.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      interval: {{ .interval }}
      # A ModelServer's series keep its namespace, and do not get the operator's.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-servers
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (include "hotseat.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    {{- with $.Values.namespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      # Server pods and router pods both have this label.
      - {key: hotseat.dev/owner, operator: Exists}
  podMetricsEndpoints:
    - port: status
      interval: {{ .interval }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}-alerts
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (include "hotseat.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (include "hotseat.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
data:
  hotseat.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
