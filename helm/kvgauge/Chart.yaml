apiVersion: v2
name: kvgauge
description: Runs kvgauge, the Prometheus exporter for KV caches, as an inference engine's sidecar or as a fleet's collector
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [prometheus, exporter, llm, kv-cache]
