"""The OpenAI API: `requests` reads what clients send, `shapes` writes what they expect, and `routes` joins the two.

A chat's prompt is made by `conversation` and `tools`, and its answer is taken apart by `reasoning` and `calls`.
"""
