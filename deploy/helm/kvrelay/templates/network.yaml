{{- if .Values.networkPolicy.enabled }}
{{- $name := include "kvrelay.name" . }}
# NIXL and the ranks of a node on several hosts ask for no secret, so only this release's pods
# may reach their ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvrelay.labels" . | nindent 14 }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{ port: http }]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-clients
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.selector" (dict "Release" .Release "component" "proxy") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{ port: http }]
{{- end }}
