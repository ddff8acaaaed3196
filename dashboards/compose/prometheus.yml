global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: kvgauge
    static_configs:
      - targets: ["sidecar:19840"]
