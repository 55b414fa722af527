# Chat, embeddings and reranking on one URL. A request picks one by its name. rag.py uses all three.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: rag
spec:
  models:
    - name: chat
      source: HuggingFaceTB/SmolLM2-135M-Instruct
      checks:
        - {messages: [{role: user, content: Hi}], expect: "."}
    - name: embed
      source: sentence-transformers/all-MiniLM-L6-v2
      checks:
        - {prompt: A kitten sleeps., near: A cat is napping., far: Shares fell on Monday.}
    - name: rerank
      source: cross-encoder/ms-marco-MiniLM-L6-v2
      checks:
        - {prompt: "Where do cats sleep?", near: Cats nap in warm places., far: Shares fell on Monday.}
