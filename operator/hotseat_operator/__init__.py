"""The Kubernetes operator, which turns each ModelServer into pods and rolls its edits out to them."""
