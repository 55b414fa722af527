"""All I/O with the API server and the pods: watch, observe, and carry out a plan. It makes no rollout decision."""
