apiVersion: v2
name: kvgauge
description: Runs an inference engine with kvgauge, the Prometheus exporter for KV caches, as its sidecar
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [prometheus, exporter, llm, kv-cache]
