{{/*
Every pool of nodes, as a JSON list. Each model has a prefill and a decode pool, with:
  kind       prefill or decode
  component  its label, and the end of its objects' names
  served     its model's first name in the API
  values     the chart's values for its kind, under those of its model
  options    its layers of options, the last one winning
*/}}
{{- define "kvrelay.pools" -}}
{{- $pools := list }}
{{- $first := include "kvrelay.modelOptions" . | fromJson }}
{{- $shared := omit (include "kvrelay.options" (list .Values.options) | fromJson) "model" "revision" "served_model_name" "chat_template" "tool_call_parser" "reasoning_parser" "speculative_config" }}
{{- range $kind := list "prefill" "decode" }}
{{- $values := index $.Values $kind }}
{{- $served := $first.served_model_name | default $first.model | include "kvrelay.firstName" }}
{{- $pools = append $pools (dict "kind" $kind "component" $kind "served" $served "values" $values "options" (list $first $values.options)) }}
{{- range $name, $other := $.Values.otherModels }}
{{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$" $name) }}
{{- fail (printf "otherModels: the key %q names pods, so it takes up to 20 of a-z, 0-9 and -. Put the API's name in its servedModelName" $name) }}
{{- end }}
{{- $served := $other.servedModelName | default $name }}
{{- $own := dict "model" (required (printf "otherModels.%s.model is required" $name) $other.model) "revision" ($other.revision | default nil) "served_model_name" $served }}
{{- $merged := mergeOverwrite (omit (deepCopy $values) "options") (get $other $kind | default dict) }}
{{- $pools = append $pools (dict "kind" $kind "component" (printf "%s-%s" $name $kind) "served" (include "kvrelay.firstName" $served) "values" $merged "options" (list $shared $own $other.options $merged.options)) }}
{{- end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* A served name may be a list, of a model's own name and its aliases. */}}
{{- define "kvrelay.firstName" -}}
{{ toString . | splitList "," | first | trim }}
{{- end }}

{{/* The options of the first model, which the proxies get too. */}}
{{- define "kvrelay.modelOptions" -}}
{{- $named := dict "model" .Values.model "revision" (.Values.revision | default nil) "served_model_name" (.Values.servedModelName | default nil) }}
{{- include "kvrelay.options" (list $named .Values.options) }}
{{- end }}

{{/* The templates below take the chart's context merged with a pool. */}}

{{- define "kvrelay.poolName" -}}
{{ include "kvrelay.name" . | trunc (int (sub 62 (len .component))) | trimSuffix "-" }}-{{ .component }}
{{- end }}

{{/* A node on several hosts is a group of pods, which Deployments cannot make. */}}
{{- define "kvrelay.workload" -}}
{{- if gt (int .values.hosts) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end }}
{{- end }}
