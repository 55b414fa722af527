# Serve it here with `hotseat serve -f examples/chat.yaml`, or on a cluster with `kubectl apply -f`.
# Then change the source, say to HuggingFaceTB/SmolLM2-360M-Instruct, and save or apply again.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: chat
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  rollout:
    checks:
      - messages: [{role: user, content: "What is the capital of France?"}]
        expect: Paris
