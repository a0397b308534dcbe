{{- $name := include "kvrelay.name" . }}
{{- $holder := include "kvrelay.apiKeySecret" . }}
{{- $own := .Values.secret }}
{{- /* What the chart makes when it is not given, and what it only passes on. */}}
{{- $made := dict }}
{{- $passed := dict }}
{{- if $own.existing }}
{{- $name = printf "%s-api-key" $name }}
{{- else }}
{{- $_ := set $made "KVRELAY_CLUSTER_SECRET" $own.clusterSecret }}
{{- $passed = dict "KVRELAY_API_KEY" $own.apiKey "HF_TOKEN" $own.hfToken "KVRELAY_REMOTE_CACHE" $own.remoteCache "KVRELAY_RESPONSE_STORE" $own.responseStore }}
{{- end }}
{{- if and (eq $holder $name) (ne $holder $own.existing) }}
{{- $_ := set $made "KVRELAY_API_KEY" $own.apiKey }}
{{- $_ := unset $passed "KVRELAY_API_KEY" }}
{{- end }}

{{- if $made }}
{{- $before := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
data:
  {{- range $key, $given := $made }}
  {{- $kept := dig "data" $key "" $before | b64dec }}
  {{ $key }}: {{ coalesce $given $kept (randAlphaNum 43) | toString | b64enc }}
  {{- end }}
  {{- range $key, $given := $passed }}
  {{- if $given }}
  {{ $key }}: {{ toString $given | b64enc }}
  {{- end }}
  {{- end }}
{{- end }}
