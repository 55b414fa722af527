"""`hotseat batch`. The input is read into a ledger on disk, and each request goes to the routes of the HTTP API.

Those are in this process or at --server, and nothing else differs. The output is all the state that a run leaves.
"""
