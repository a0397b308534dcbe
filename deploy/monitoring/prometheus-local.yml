# For `kvrelay serve`, or nodes started by hand. The proxy lists the nodes that have joined it.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [../helm/kvrelay/monitoring/alerts.yml]

scrape_configs:
  - job_name: kvrelay-proxy
    static_configs:
      - targets: ["127.0.0.1:8000"]
  - job_name: kvrelay-node
    http_sd_configs:
      - url: http://127.0.0.1:8000/cluster/targets
        refresh_interval: 5s
        # With --api-key:
        # authorization: { credentials_file: /path/to/the/key }
