{{- range include "kvrelay.pools" . | fromJsonArray }}
{{- $pool := merge (pick $ "Values" "Release" "Chart") . (dict "port" "http") }}
---
{{ include "kvrelay.workload" $pool }}
metadata:
  name: {{ include "kvrelay.poolName" $pool }}
  labels: {{- include "kvrelay.selector" $pool | nindent 4 }}
spec:
  {{- if not .values.autoscaling.enabled }}
  replicas: {{ .values.replicas }}
  {{- end }}
  {{- if gt (int .values.hosts) 1 }}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson .values.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ .values.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "kvrelay.nodePod" $pool | nindent 6 }}
    workerTemplate: {{- include "kvrelay.nodePod" (set $pool "port" "health") | nindent 6 }}
  {{- else }}
  # A new node joins every proxy before an old one is told to go.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {{ toJson .values.rollingUpdate }}
  selector:
    matchLabels: {{- include "kvrelay.selector" $pool | nindent 6 }}
  template: {{- include "kvrelay.nodePod" $pool | nindent 4 }}
  {{- end }}
{{- end }}
