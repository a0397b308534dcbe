{{- range $kind := list "proxy" "prefill" "decode" }}
{{- $context := dict "Release" $.Release "kind" $kind }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvrelay.name" $ }}-{{ $kind }}
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  maxUnavailable: {{ (index $.Values $kind).maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.selector" $context | nindent 6 }}
{{- end }}
