"""OpenTelemetry. The SDK is imported only when tracing is on."""

import os

from sayso.config.settings import TracingSettings


def wanted(settings: TracingSettings) -> bool:
    exporters = {name.strip() for name in os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",")} - {""}
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or (exporters and "otlp" not in exporters):
        return False
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return bool(exporters or settings.endpoint or any(map(os.environ.get, endpoints)))
