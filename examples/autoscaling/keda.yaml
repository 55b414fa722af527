# Scales the ModelServer chat of the namespace default by its queue. Needs KEDA, and a Prometheus that scrapes the pods.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
  namespace: default
spec:
  scaleTargetRef: {apiVersion: hotseat.dev/v1alpha1, kind: ModelServer, name: chat}
  # Not 0, which turns the ModelServer off. To go to zero, set its scaleToZero, so that a request is held and wakes it.
  # With no pod the queries return nothing, which KEDA reads as 0.
  minReplicaCount: 1
  maxReplicaCount: 4
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    # One replica for every 8 requests that wait. Those held by a switch are left out, so a switch asks for no GPU.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum(avg_over_time(vllm:num_requests_waiting{namespace="default", model_name="chat"}[1m]))
          - sum(avg_over_time(hotseat_held_requests{namespace="default", model_name="chat"}[1m]))
        threshold: "8"
    # Enough replicas empty the queue. This keeps them for as long as they are busy; set it to what one can run.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(vllm:num_requests_running{namespace="default", model_name="chat"}[1m]))
        threshold: "64"
