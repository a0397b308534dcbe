{{- $proxies := dict "component" "proxy" "values" .Values.proxy }}
{{- range prepend (include "kvrelay.pools" . | fromJsonArray) $proxies }}
{{- $pool := merge (pick $ "Release") . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvrelay.poolName" $pool }}
  labels: {{- include "kvrelay.selector" $pool | nindent 4 }}
spec:
  maxUnavailable: {{ .values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.selector" $pool | nindent 6 }}
{{- end }}
