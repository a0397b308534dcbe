{{/*
Takes the chart's context and a key that the chart can make, and names the Secret that holds it.
A Secret of the user's that cannot be looked up must have the key, or the pods do not start.
*/}}
{{- define "kvrelay.holder" -}}
{{- $chart := first . }}
{{- $name := include "kvrelay.name" $chart }}
{{- with $chart.Values.secret.existing }}
{{- $theirs := lookup "v1" "Secret" $chart.Release.Namespace . }}
{{- if and $theirs (not (hasKey ($theirs.data | default dict) (last $))) }}{{ $name }}-made{{ else }}{{ . }}{{ end }}
{{- else }}
{{- $name }}
{{- end }}
{{- end }}

{{- define "kvrelay.secretKeyRef" -}}
{ secretKeyRef: { name: {{ include "kvrelay.holder" . | quote }}, key: {{ last . }} } }
{{- end }}

{{/* Not empty unless the proxy's options set the API key. */}}
{{- define "kvrelay.ownApiKey" -}}
{{- if not (hasKey (include "kvrelay.proxyOptions" . | fromJson) "api_key") }}yes{{ end }}
{{- end }}

{{/* Not empty if the chart runs a store for responses, since the values name no other. */}}
{{- define "kvrelay.ownResponseStore" -}}
{{- if not .Values.responseStore }}
{{- fail "--reuse-values has kept an older chart's defaults: use --reset-then-reuse-values" }}
{{- end }}
{{- $named := or .Values.secret.responseStore (hasKey (include "kvrelay.proxyOptions" . | fromJson) "response_store") }}
{{- if and .Values.responseStore.enabled (not $named) }}yes{{ end }}
{{- end }}

{{/* The name of the Secret with the tenants' file, if there are tenants. */}}
{{- define "kvrelay.tenantsSecret" -}}
{{- if and .Values.tenants .Values.tenantsSecret }}{{ fail "give tenants or tenantsSecret, not both" }}{{ end }}
{{- if .Values.tenants }}{{ include "kvrelay.name" . }}-tenants{{ else }}{{ .Values.tenantsSecret }}{{ end }}
{{- end }}
