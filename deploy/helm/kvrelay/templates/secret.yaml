{{- $own := .Values.secret }}
{{- $name := printf ($own.existing | empty | ternary "%s" "%s-made") (include "kvrelay.name" .) }}
{{- /* What the chart makes when it is not given, and what it only passes on. */}}
{{- $wanted := dict "CACHE_KEY" $own.cacheKey }}
{{- $made := dict }}
{{- $passed := dict }}
{{- if not $own.existing }}
{{- $_ := set $made "KVRELAY_CLUSTER_SECRET" $own.clusterSecret }}
{{- $passed = dict "HF_TOKEN" $own.hfToken "KVRELAY_REMOTE_CACHE" $own.remoteCache "KVRELAY_RESPONSE_STORE" $own.responseStore }}
{{- end }}
{{- if include "kvrelay.ownApiKey" . }}
{{- $_ := set $wanted "KVRELAY_API_KEY" (kindIs "slice" $own.apiKey | ternary (toJson $own.apiKey) $own.apiKey) }}
{{- end }}
{{- if include "kvrelay.ownResponseStore" . }}
{{- $_ := set $wanted "STORE_PASSWORD" "" }}
{{- end }}
{{- range $key, $given := $wanted }}
{{- if ne (include "kvrelay.holder" (list $ $key)) $own.existing }}
{{- $_ := set $made $key $given }}
{{- end }}
{{- end }}

{{- if $made }}
{{- $before := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if not (dig "data" "CACHE_KEY" "" $before) }}
{{- /* A release without a cache key sent its cluster secret in the clear, so that is not kept. */}}
{{- $before = dict "data" (omit ($before.data | default dict) "KVRELAY_CLUSTER_SECRET") }}
{{- end }}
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

{{- with .Values.tenants }}
---
# The proxies read it again when it changes, so that replaces no pod.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kvrelay.tenantsSecret" $ }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
data:
  tenants.yaml: {{ dict "tenants" . | toPrettyJson | b64enc }}
{{- end }}
