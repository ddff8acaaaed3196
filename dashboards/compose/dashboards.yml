apiVersion: 1
providers:
  - name: kvgauge
    type: file
    options: {path: /etc/kvgauge}
