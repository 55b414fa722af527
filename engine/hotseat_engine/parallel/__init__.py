"""One model on several GPUs, with a process for each.

Rank 0 is the engine's own process. It schedules and samples, and sends each step to the `follower`s, so that all make
the same kernel calls on their own `shard` and meet in their `group`'s collectives. `team` starts and watches them.
"""
