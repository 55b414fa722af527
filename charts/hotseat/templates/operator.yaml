{{- $pod := .Values.operator.pod -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "hotseat.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two operators must never run at once. Models serve while none runs.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "hotseat.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "hotseat.labels" . | fromYaml) $pod.labels | toYaml | nindent 8 }}
      {{- /* The operator reads its configuration once, so a change must restart it. */}}
      {{- $checksum := dict "checksum/config" (include "hotseat.config" . | sha256sum) }}
      annotations: {{- merge $checksum $pod.annotations | toYaml | nindent 8 }}
    spec:
      {{- range $field, $value := omit $pod "labels" "annotations" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      serviceAccountName: {{ include "hotseat.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "hotseat.image" (list . .Values.operator.image) | quote }}
          imagePullPolicy: {{ .Values.operator.image.pullPolicy }}
          args:
            - --config=/etc/hotseat/config.json
            - --health-port=8080
            - --log-level={{ .Values.operator.logLevel }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 1
            failureThreshold: 120
          # Fails when a watch has gone silent, or a reconcile hangs.
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/hotseat, readOnly: true}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap:
            name: {{ include "hotseat.name" . }}
