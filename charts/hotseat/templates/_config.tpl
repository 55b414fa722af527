{{/* The operator's --config file. */}}
{{- define "hotseat.config" -}}
{{- dict
  "serverImage" (include "hotseat.image" (list . .Values.server.image))
  "rollOutServerImage" .Values.server.rollOutImage
  "namespaces" .Values.namespaces
  "podDefaults" (include "hotseat.podDefaults" .Values.server | fromJson)
  "policy" .Values.policy
  "routerImage" (include "hotseat.image" (list . .Values.operator.image))
  "routerPullPolicy" .Values.operator.image.pullPolicy
  "routerPod" (.Values.router | default dict).pod
  | toPrettyJson }}
{{- end }}

{{/* server.pod, plus the variables and the volume that the other server values stand for. */}}
{{- define "hotseat.podDefaults" -}}
{{- $pod := deepCopy .pod }}
{{- $variables := dict
  "HF_ENDPOINT" .hubEndpoint
  "AWS_ENDPOINT_URL" .s3.endpoint
  "AWS_DEFAULT_REGION" .s3.region
  "HTTP_PROXY" .proxy.http
  "HTTPS_PROXY" .proxy.https
  "NO_PROXY" (join "," .proxy.noProxy) }}
{{- if .caBundle.configMapName }}
  {{- /* The hub's client reads SSL_CERT_FILE, and botocore reads AWS_CA_BUNDLE. */}}
  {{- range list "SSL_CERT_FILE" "AWS_CA_BUNDLE" }}
    {{- $_ := set $variables . "/etc/hotseat/ca/ca.crt" }}
  {{- end }}
  {{- $source := dict "name" .caBundle.configMapName "items" (list (dict "key" .caBundle.key "path" "ca.crt")) }}
  {{- $volume := dict "name" "hotseat-ca" "configMap" $source }}
  {{- $mount := dict "name" "hotseat-ca" "mountPath" "/etc/hotseat/ca" "readOnly" true }}
  {{- $_ := set $pod "volumes" (append ($pod.volumes | default list) $volume) }}
  {{- $_ := set $pod "volumeMounts" (append ($pod.volumeMounts | default list) $mount) }}
{{- end }}
{{- range $pod.env }}
  {{- $_ := unset $variables .name }}
{{- end }}
{{- range $name, $value := $variables }}
  {{- if $value }}
    {{- $_ := set $pod "env" (append ($pod.env | default list) (dict "name" $name "value" $value)) }}
  {{- end }}
{{- end }}
{{- toJson $pod }}
{{- end }}
