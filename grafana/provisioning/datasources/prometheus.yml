apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # Keep it at Prometheus's scrape interval, or rates may have gaps.
      timeInterval: 15s
