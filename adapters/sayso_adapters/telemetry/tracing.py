"""The tracer, on the OpenTelemetry SDK and its OTLP exporters."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from sayso import __version__
from sayso.config.settings import TracingSettings
from sayso.ports import Attributes

_KINDS = {"server": trace.SpanKind.SERVER, "client": trace.SpanKind.CLIENT, "internal": trace.SpanKind.INTERNAL}
_PAYLOADS = ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result")  # JSON, and masked already.
_PAYLOAD_CHARACTERS = 16_384


class _Span:
    def __init__(self, span: trace.Span, mask: Callable[[str], str]) -> None:
        self._span, self._mask = span, mask

    @property
    def trace_id(self) -> str | None:
        context = self._span.get_span_context()
        return f"{context.trace_id:032x}" if context.is_valid else None

    def annotate(self, attributes: Attributes) -> None:
        if self._span.is_recording():
            for key, value in attributes.items():
                if isinstance(value, str):
                    value = value[:_PAYLOAD_CHARACTERS] if key in _PAYLOADS else self._mask(value)
                self._span.set_attribute(key, value)

    def fail(self, error_type: str) -> None:
        self._span.set_attribute("error.type", error_type)
        self._span.set_status(trace.StatusCode.ERROR)

    def carrier(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        propagate.inject(fields, trace.set_span_in_context(self._span))
        return fields


class OtelTracer:
    def __init__(self, settings: TracingSettings, mask: Callable[[str], str]) -> None:
        self.payloads, self._mask = settings.payloads, mask
        resource = Resource.create({"service.name": "sayso", "service.version": __version__})
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(settings)))
        self._tracer = self._provider.get_tracer("sayso", __version__)

    @contextmanager
    def span(
        self,
        name: str,
        attributes: Attributes,
        kind: Literal["server", "client", "internal"] = "internal",
        parents: tuple[Mapping[str, str], ...] = (),
    ) -> Iterator[_Span]:
        contexts = [(c, trace.get_current_span(c).get_span_context()) for c in map(propagate.extract, parents)]
        valid: list[tuple[Context, trace.SpanContext]] = [pair for pair in contexts if pair[1].is_valid]
        # An exception's text could quote arguments or credentials, so only its type is recorded.
        with self._tracer.start_as_current_span(
            self._mask(name),
            valid[0][0] if valid else None,
            _KINDS[kind],
            links=[trace.Link(other) for _, other in valid[1:]],
            record_exception=False,
            set_status_on_exception=False,
        ) as started:
            span = _Span(started, self._mask)
            span.annotate(attributes)
            try:
                yield span
            except Exception as error:
                span.fail(str(getattr(error, "code", type(error).__name__)))
                raise

    def current(self) -> _Span:
        return _Span(trace.get_current_span(), self._mask)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(settings: TracingSettings) -> SpanExporter:
    """What the config leaves out, the exporters read from the standard variables."""
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol: str | None = settings.protocol or next((os.environ[name] for name in names if os.environ.get(name)), None)
    headers = {name.lower(): value for name, value in settings.headers.items()} or None
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(settings.endpoint, headers=headers)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    base = settings.endpoint and settings.endpoint.rstrip("/").removesuffix("/v1/traces")
    return http.OTLPSpanExporter(base and f"{base}/v1/traces", headers=headers)
