"""The Kubernetes operator, which turns each ModelServer into pods and rolls its edits out to them.

From the top: `monitoring` is the operator's own port, `cluster` reads and writes Kubernetes, `planning` decides,
`workloads` renders the owned objects, and `config` holds the chart's values. It imports no server or engine code.
"""
