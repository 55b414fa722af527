# Requests need the header `Authorization: Bearer KEY`. Every value of the Secret is a key:
#   kubectl create secret generic chat-keys --from-literal=web=$(openssl rand -hex 24)
# To rotate one, add the new key to the Secret, move its clients, and remove the old one. No pod restarts.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: api-keys
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  auth:
    secretName: chat-keys
