"""Prometheus metrics, under the names that gateways and dashboards know from vLLM. They outlive any one engine.

This package observes the host, and may not change what it does.
"""
