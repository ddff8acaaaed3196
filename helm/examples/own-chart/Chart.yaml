apiVersion: v2
name: own-chart
description: A chart with a workload of its own, which takes the sidecar and its monitoring from kvgauge's chart
version: 0.1.0
dependencies:
  - name: kvgauge
    version: ">=0.1.0"
    repository: file://../../kvgauge
