"""Turns a conversation into a prompt, and finds the reasoning and the tool calls in a model's answer.

It may not know of any API dialect or of HTTP. What a client got wrong is raised as the engine's RequestError,
and a fault of the model's template as its ModelError.
"""
