"""The admin routes, which change the model or the adapters of a server that follows no manifest.

They only turn a request into an assignment. Loading it is the job of `hosting.manager`.
"""
