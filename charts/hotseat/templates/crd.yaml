{{- /* The CRD is a template, since Helm never upgrades what is in a chart's crds folder. */ -}}
{{- if .Values.installCRD }}
{{ .Files.Get "files/modelservers.yaml" }}
{{- end }}
