# Two replicas with one GPU each. Change the source and apply again: they switch in turn, on the GPUs that they hold.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: gpu
spec:
  model:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
  replicas: 2
  resources:
    limits:
      nvidia.com/gpu: 1
      memory: 8Gi
  rollout:
    checks:
      - messages: [{role: user, content: "What is the capital of France?"}]
        expect: Paris
  pod:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
