# Scales a model that runs on the CPU by its CPU use, and to zero when idle. Needs a metrics server.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: chat
spec:
  # No replicas here: applying the file again would undo the autoscaler's choice.
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  # The autoscaler chooses how many pods there are while requests come. This removes them all when none comes.
  scaleToZero: {after: 30m}
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {cpu: 2, memory: 4Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat
  # With no pod there are no metrics, and Argo CD would count the autoscaler as Degraded.
  annotations: {argocd.argoproj.io/ignore-healthcheck: "true"}
spec:
  scaleTargetRef: {apiVersion: hotseat.dev/v1alpha1, kind: ModelServer, name: chat}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    # Loading a model uses the CPU too, and is no reason for another replica.
    scaleUp: {stabilizationWindowSeconds: 120}
