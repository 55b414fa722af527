"""The routes for rerankers, as Cohere, Jina and vLLM have them."""
