# The demo, its sidecar, Prometheus and Grafana: `docker compose up --build`, then open http://localhost:3000.
name: kvgauge

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  sidecar:
    <<: *confined
    build: {context: ., target: sidecar}
    command: [serve, --push.expect=demo]
    ports: ["127.0.0.1:19840:19840"]

  demo:
    <<: *confined
    build: {context: ., target: engine}
    # Without --tiny it downloads a real model, at each start.
    command: [demo, --tiny, --duration=0, "--push=http://127.0.0.1:19841"]
    # As in a pod, the two share a loopback, and nothing else can push.
    network_mode: service:sidecar
    tmpfs: [/tmp]

  prometheus:
    image: prom/prometheus:v3.5.3
    volumes:
      - ./dashboards/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./dashboards/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/kvgauge/overview.json
    volumes:
      - ./dashboards/compose/datasources.yml:/etc/grafana/provisioning/datasources/kvgauge.yml:ro
      - ./dashboards/compose/dashboards.yml:/etc/grafana/provisioning/dashboards/kvgauge.yml:ro
      - ./dashboards/grafana:/etc/kvgauge:ro
    ports: ["127.0.0.1:3000:3000"]
