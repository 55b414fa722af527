"""The operator's own port, with its liveness probe and its metrics. It changes nothing in the cluster."""
