{{- $name := include "kvrelay.name" . }}
{{- $labels := merge (include "kvrelay.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      # The labels that the rules and the dashboard go by.
      relabelings:
        - { targetLabel: job, replacement: kvrelay-node }
        - { targetLabel: job, replacement: kvrelay-proxy, sourceLabels: [container], regex: proxy }
        - { targetLabel: pool, sourceLabels: [container], regex: (prefill|decode) }
        - { targetLabel: release, replacement: {{ quote .Release.Name }} }
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  kvrelay.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
