"""The admin routes, which change the model or its adapters where no manifest rules.

They only turn a request into an assignment. Loading it is the job of `hosting.manager`.
"""
