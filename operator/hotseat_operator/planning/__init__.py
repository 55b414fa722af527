"""Decides what to do about one ModelServer, and gives each action its reason. It does no I/O and reads no clock.

Start at `plan.make_plan`. `advance` works out where the rollout stands. From that, `report` words the status,
`objects` and `assignments` choose the writes, and `polling` says when to look again.

With a router, `scale_to_zero` first chooses the number of pods, and `routing` and `routes` add the router's share.
"""
