# Four models behind one URL. Those that fit in memory stay loaded, and the others are woken by a request.
# With no cluster: hotseat serve -f examples/many-models.yaml
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: many-models
spec:
  models:
    - name: chat  # The first entry also answers requests that name no model.
      source: HuggingFaceTB/SmolLM2-135M-Instruct
      checks:
        - messages: [{role: user, content: "What is the capital of France?"}]
          expect: Paris
    - name: large
      source: HuggingFaceTB/SmolLM2-360M-Instruct
      maxModelLen: 2048
    - name: complete
      source: distilbert/distilgpt2
    - name: embed
      source: sentence-transformers/all-MiniLM-L6-v2
      pinned: true
  sharing:
    idleTimeout: 10m
