# Prometheus rules for Compose, `kvrelay serve` and the chart. docs/metrics.md says what to do
# about each. `namespace` and `release` keep apart the clusters that share a Prometheus.
groups:
  - name: kvrelay
    rules:
      # Answers stay right when hand-offs fail, so nothing else would tell.
      - alert: KvrelayKVRecomputed
        expr: |
          sum by (namespace, release) (rate(kvrelay_recomputed_tokens_total{reason="load_failure"}[5m]))
            > 0.05 * sum by (namespace, release) (rate(kvrelay_loaded_tokens_total[5m]))
          or
          sum by (namespace, release) (rate(kvrelay_store_fallbacks_total[5m]))
            > 0.05 * sum by (namespace, release) (rate(kvrelay_routes_total{kind="disaggregated"}[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: KV is being recomputed instead of transferred

      # A long prompt gives no output either, but its nodes compute.
      - alert: KvrelayNoProgress
        expr: |
          sum by (namespace, release) (kvrelay_active_requests) > 0
          and
          sum by (namespace, release) (rate(kvrelay_output_tokens_total[2m])) == 0
          unless
          sum by (namespace, release) (rate(kvrelay_computed_tokens_total[2m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Work waits and nothing progresses

      - alert: KvrelayNodeStalled
        expr: kvrelay_stalled_seconds > 30
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: Work waits on {{ $labels.instance }} and nothing progresses there

      - alert: KvrelayNoProxy
        expr: absent(up{job="kvrelay-proxy"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No proxy answers Prometheus

      - alert: KvrelayNoReadyNode
        expr: sum without (role) (kvrelay_nodes{state="ready"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The proxy at {{ $labels.instance }} has no ready node

      # The rule above is quiet while there are nodes of another model, or of a version on standby.
      - alert: KvrelayModelDown
        expr: |
          kvrelay_model_up == 0
          and ignoring (model)
          sum without (role, state) (kvrelay_nodes{state="ready"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot serve {{ $labels.model }}

      # The other pool takes over, so no request fails. A pool that never had a node is by design.
      - alert: KvrelayPoolEmpty
        expr: |
          max by (namespace, release, role) (kvrelay_nodes{state="ready"}) == 0
          and
          max by (namespace, release, role) (max_over_time(kvrelay_nodes{state="ready"}[6h])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No {{ $labels.role }} node is left

      - alert: KvrelayTargetDown
        expr: up{job=~"kvrelay-(proxy|node)"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus"

      - alert: KvrelayRequestsFail
        expr: |
          sum by (namespace, release) (rate(kvrelay_requests_total{outcome=~"error|unavailable"}[5m]))
            > 0.05 * sum by (namespace, release) (rate(kvrelay_requests_total[5m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of requests fail

      # Late requests wait in the proxy, so its queue can take a long time to fill and give a 429.
      - alert: KvrelayOverloaded
        expr: |
          sum by (namespace, release) (rate(kvrelay_requests_total{outcome="rejected"}[5m]))
            > 0.01 * sum by (namespace, release) (rate(kvrelay_requests_total[5m]))
          or
          sum by (namespace, release) (rate(kvrelay_late_requests_total[5m]))
            > 0.1 * sum by (namespace, release) (rate(kvrelay_requests_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of requests are turned away with 429, or over 10% are late and wait

      - alert: KvrelaySlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, release, le) (rate(kvrelay_first_token_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of requests wait more than 10 s for their first token

      - alert: KvrelayRepeatedFailovers
        expr: sum by (namespace, release) (rate(kvrelay_failovers_total{cause!="drain"}[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Streams keep losing their nodes

      - alert: KvrelayTierDown
        expr: kvrelay_tier_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.tier }} tier is down for {{ $labels.instance }}

      - alert: KvrelayCacheFull
        expr: rate(kvrelay_preemptions_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests for lack of blocks"
