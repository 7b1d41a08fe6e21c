apiVersion: 1

providers:
  - name: weir
    type: file
    allowUiUpdates: false
    options:
      path: /var/lib/grafana/dashboards
