"""The Grafana dashboards and Prometheus rules, as code. ``make generate`` writes their files."""
