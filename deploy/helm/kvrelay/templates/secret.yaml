{{- if not .Values.secret.existing }}
{{- $name := include "kvrelay.name" . }}
{{- $kept := dig "data" "KVRELAY_CLUSTER_SECRET" "" (lookup "v1" "Secret" .Release.Namespace $name) | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
data:
  {{- with .Values.secret }}
  KVRELAY_CLUSTER_SECRET: {{ coalesce .clusterSecret $kept (randAlphaNum 43) | toString | b64enc }}
  {{- range $key, $value := dict "KVRELAY_API_KEY" .apiKey "HF_TOKEN" .hfToken "KVRELAY_REMOTE_CACHE" .remoteCache }}
  {{- if $value }}
  {{ $key }}: {{ toString $value | b64enc }}
  {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
