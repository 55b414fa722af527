"""The operator's settings and its policy for pods, as the chart's values give them. It does no I/O."""
