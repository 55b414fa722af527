"""Runs one plain `request` through the `pipeline`, and answers with neutral `events`.

It may not know any dialect's wire format. An error names a field of the plain request, and the dialect respells it.
"""
