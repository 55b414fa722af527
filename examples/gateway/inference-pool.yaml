# Sends each request to the replica of the ModelServer chat that has the shortest queue and the most free KV cache.
# Needs the Gateway API Inference Extension, a Gateway named inference, and an endpoint picker for this pool behind
# the Service chat-picker. The picker's default metric names are ours.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: chat
spec:
  selector:
    matchLabels:
      hotseat.dev/server: chat
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: chat-picker
    port: {number: 9002}
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs:
    - name: inference
  rules:
    - backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: chat}
      # Longer than rollout.holdTimeout, or the gateway would fail the requests that a switch holds.
      timeouts: {request: 10m}
