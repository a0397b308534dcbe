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

{{- define "kvrelay.proxyOptions" -}}
{{- include "kvrelay.options" (list .Values.options .Values.proxy.options) }}
{{- end }}

{{/* The templates below take the chart's context merged with a pool, of nodes or of proxies. */}}

{{- define "kvrelay.selector" -}}
{{ include "kvrelay.labels" . }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "kvrelay.annotations" -}}
prometheus.io/scrape: {{ eq .port "http" | quote }}
prometheus.io/port: {{ eq .kind "proxy" | ternary "8000" "8100" | quote }}
# Pods read the Secret only as they start, so a change to it must replace them.
checksum/secret: {{ toJson .Values.secret | sha256sum | quote }}
{{- end }}

{{- define "kvrelay.pod" -}}
# A Service named kvrelay would otherwise set KVRELAY_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .values.nodeSelector }}
tolerations: {{ toJson .values.tolerations }}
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

{{- define "kvrelay.volumes" -}}
{{- if .Values.claims.models -}}
- { name: models, persistentVolumeClaim: { claimName: {{ .Values.claims.models | quote }} } }
{{- else -}}
- { name: models, emptyDir: {} }
{{- end }}
- name: cache-key
  secret:
    secretName: {{ include "kvrelay.holder" (list . "CACHE_KEY") | quote }}
    items: [{ key: CACHE_KEY, path: key }]
    defaultMode: 0440
{{- end }}

{{- define "kvrelay.mounts" -}}
- { name: models, mountPath: /data/models }
- { name: cache-key, mountPath: /etc/kvrelay/cache, readOnly: true }
{{- end }}

{{/* Ends with the list `env`, which the caller may add to. "defaults" are options that values may replace. */}}
{{- define "kvrelay.container" -}}
name: {{ .kind }}
image: "{{ required "image.repository is required: push the image, and name it here" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
args: [{{ .kind }}]
ports:
  - { name: {{ .port }}, containerPort: {{ eq .kind "proxy" | ternary 8000 8100 }} }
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
  {{- $files := dict "cache_key_file" "/etc/kvrelay/cache/key" }}
  {{- if include "kvrelay.tenantsSecret" . }}
  {{- /* A node never opens it. The option only closes the node's own routes to API keys. */}}
  {{- $_ := set $files "tenants" "/etc/kvrelay/tenants/tenants.yaml" }}
  {{- end }}
  {{- $options := include "kvrelay.options" (concat (list $files .defaults) .options) | fromJson }}
  {{- range $name, $value := $options }}
  - name: KVRELAY_{{ upper $name }}
    value: {{ quote $value }}
  {{- end }}
  {{- if and (include "kvrelay.ownApiKey" .) (not (hasKey $options "api_key")) }}
  - name: KVRELAY_API_KEY
    valueFrom: {{ include "kvrelay.secretKeyRef" (list . "KVRELAY_API_KEY") }}
  {{- end }}
{{- end }}
