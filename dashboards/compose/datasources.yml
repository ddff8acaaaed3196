apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # Grafana sizes the windows of rates by this, so it is Prometheus's scrape interval.
    jsonData: {timeInterval: 5s}
