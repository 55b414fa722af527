"""Sends spans to an OpenTelemetry collector, for servers and routers. The SDK is imported only once tracing is on."""
