{{- define "kvrelay.name" -}}
{{ (contains "kvrelay" .Release.Name) | ternary .Release.Name (printf "%s-kvrelay" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "kvrelay.labels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/*
Merges a list of maps of options, the last one winning, into a JSON object of texts.
A null, such as `api-key:` with nothing after it, counts as if the line were not there.
*/}}
{{- define "kvrelay.options" -}}
{{- $options := dict }}
{{- range $layer := . }}
{{- range $name, $value := $layer }}
{{- if not (kindIs "invalid" $value) }}
{{- /* toJson keeps a large number out of exponent form. */}}
{{- $_ := set $options ($name | replace "-" "_") (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $options }}
{{- end }}

{{/*
The name of the Secret that holds the API key, or nothing if the proxy's options set the key.
A Secret of the user's that cannot be looked up must have the key, or the pods do not start.
*/}}
{{- define "kvrelay.apiKeySecret" -}}
{{- $options := include "kvrelay.options" (list .Values.options .Values.proxy.options) | fromJson }}
{{- if hasKey $options "api_key" }}
{{- else if .Values.secret.existing }}
{{- $theirs := lookup "v1" "Secret" .Release.Namespace .Values.secret.existing }}
{{- if and $theirs (not (hasKey ($theirs.data | default dict) "KVRELAY_API_KEY")) }}
{{- include "kvrelay.name" . }}-api-key
{{- else }}
{{- .Values.secret.existing }}
{{- end }}
{{- else }}
{{- include "kvrelay.name" . }}
{{- end }}
{{- end }}

{{- define "kvrelay.clusterSecret" -}}
{ secretKeyRef: { name: {{ .Values.secret.existing | default (include "kvrelay.name" .) | quote }}, key: KVRELAY_CLUSTER_SECRET } }
{{- end }}

{{/* Not empty if the chart runs a store for responses, since the values name no other. */}}
{{- define "kvrelay.ownResponseStore" -}}
{{- $options := include "kvrelay.options" (list .Values.options .Values.proxy.options) | fromJson }}
{{- if and .Values.responseStore.enabled (not .Values.secret.responseStore) (not (hasKey $options "response_store")) }}yes{{ end }}
{{- end }}

{{/* The templates below take the chart's context with "kind" added: proxy, prefill or decode. */}}

{{- define "kvrelay.selector" -}}
{{ include "kvrelay.labels" . }}
app.kubernetes.io/component: {{ .kind }}
{{- end }}

{{- define "kvrelay.annotations" -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ eq .kind "proxy" | ternary "8000" "8100" | quote }}
# Pods read the Secret only as they start, so a change to it must replace them.
checksum/secret: {{ toJson .Values.secret | sha256sum | quote }}
{{- end }}

{{- define "kvrelay.pod" -}}
{{- $own := index .Values .kind -}}
# A Service named kvrelay would otherwise set KVRELAY_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "kvrelay.selector" . | nindent 8 }}
{{- end }}

{{- define "kvrelay.models" -}}
{{- if .Values.claims.models -}}
{ name: models, persistentVolumeClaim: { claimName: {{ .Values.claims.models | quote }} } }
{{- else -}}
{ name: models, emptyDir: {} }
{{- end }}
{{- end }}

{{/* Ends with the list `env`, which the caller may add to. "defaults" are options that values may replace. */}}
{{- define "kvrelay.container" -}}
name: {{ .kind }}
image: "{{ required "image.repository is required: push the image, and name it here" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
args: [{{ .kind }}]
ports:
  - { name: http, containerPort: {{ eq .kind "proxy" | ternary 8000 8100 }} }
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
    {{- if and .Values.rdma.resource (ne .kind "proxy") }}
    add: [IPC_LOCK]
    {{- end }}
envFrom:
  - secretRef: { name: {{ .Values.secret.existing | default (include "kvrelay.name" .) | quote }} }
env:
  {{- $layers := list (dict "model" .Values.model) .defaults .Values.options (index .Values .kind).options }}
  {{- $options := include "kvrelay.options" $layers | fromJson }}
  {{- range $name, $value := $options }}
  - name: KVRELAY_{{ upper $name }}
    value: {{ quote $value }}
  {{- end }}
  {{- $holder := include "kvrelay.apiKeySecret" . }}
  {{- if and $holder (not (hasKey $options "api_key")) }}
  - name: KVRELAY_API_KEY
    valueFrom: { secretKeyRef: { name: {{ quote $holder }}, key: KVRELAY_API_KEY } }
  {{- end }}
{{- end }}
