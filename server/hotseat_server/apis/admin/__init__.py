"""Changing the model where no manifest rules.

The `manager` gives the supervisor one order at a time. Orders come from the admin `routes` and those for `adapters`,
or from clients that take `turns` with the models of a `catalog`.
"""
