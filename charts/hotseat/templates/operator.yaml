apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "hotseat.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "hotseat.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two must never run at once. Models serve while it is down.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "hotseat.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hotseat.labels" . | nindent 8 }}
    spec:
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
            - --server-image={{ include "hotseat.image" (list . .Values.server.image) }}
            - --health-port=8080
            - --log-level={{ .Values.operator.logLevel }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
