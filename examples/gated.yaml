# A model whose terms you must accept on the hub. Do that, and then:
#   kubectl create secret generic hub-token --from-literal=HF_TOKEN=...
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: gated
spec:
  model:
    source: meta-llama/Llama-3.2-1B-Instruct
  credentials:
    secretName: hub-token
  resources:
    limits:
      nvidia.com/gpu: 1
      memory: 16Gi
