# Answers /v1/embeddings. A model with other vectors is refused unless rollout.allowEmbeddingChange is set.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: embeddings
spec:
  model:
    source: sentence-transformers/all-MiniLM-L6-v2
  rollout:
    checks:
      - {prompt: A kitten sleeps., near: A cat is napping., far: Shares fell on Monday.}
