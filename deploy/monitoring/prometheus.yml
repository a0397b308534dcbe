# For Compose.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [../helm/kvrelay/monitoring/alerts.yml]

scrape_configs:
  # A Compose service's name resolves to all of its replicas.
  - job_name: kvrelay-proxy
    dns_sd_configs:
      - { names: [proxy], type: A, port: 8000, refresh_interval: 5s }
  - job_name: kvrelay-node
    dns_sd_configs:
      - { names: [prefill, decode], type: A, port: 8100, refresh_interval: 5s }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: pool }
