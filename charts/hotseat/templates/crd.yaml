{{- /* A template, since Helm never upgrades what is in a chart's crds folder. */ -}}
{{ .Files.Get "files/modelservers.yaml" }}
