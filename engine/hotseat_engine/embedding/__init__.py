"""Runs embedding models and rerankers, which read each text in one step and so need no scheduler or prefix cache."""
