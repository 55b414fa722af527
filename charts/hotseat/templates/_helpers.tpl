{{- define "hotseat.name" -}}
{{ printf "%s-operator" .Release.Name }}
{{- end }}

{{- define "hotseat.selector" -}}
app.kubernetes.io/name: hotseat-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hotseat.labels" -}}
{{ include "hotseat.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list: the root context and an image's values. */}}
{{- define "hotseat.image" -}}
{{- $image := index . 1 -}}
{{ required "an image needs a repository" $image.repository }}:{{ $image.tag | default (first .).Chart.AppVersion }}
{{- end }}
