# The GPU is given back after 30 minutes with no request. The next request is held while a pod starts.
#   kubectl create secret generic chat-keys --from-literal=web=$(openssl rand -hex 24)
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: scale-to-zero
spec:
  model:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
  scaleToZero:
    after: 30m
  # The router checks the key first, so a request with no valid key starts no pod.
  auth:
    secretName: chat-keys
  # A PersistentVolumeClaim of yours. Without one, each new pod downloads the model again.
  cache:
    claimName: model-cache
  rollout:
    # Long enough for a node to be added, the image to be pulled and the model to load.
    holdTimeout: 10m
  resources:
    limits: {nvidia.com/gpu: 1}
