{{- $name := include "kvrelay.name" . }}
{{- /* Clients keep arriving until the Service has heard that a pod is going. */}}
{{- $defaults := dict "drain_delay" 5 "drain_timeout" .Values.proxy.drainSeconds }}
{{- $given := include "kvrelay.proxyOptions" . | fromJson }}
{{- if not (or $given.vllm_prefill $given.vllm_decode) }}
{{- /* Traffic then follows the nodes as a rolling update replaces them. */}}
{{- $_ := set $defaults "rollout" "auto" }}
{{- end }}
{{- $others := list }}
{{- range $key, $other := .Values.otherModels }}
{{- $others = append $others ($other.servedModelName | default $key | include "kvrelay.firstName") }}
{{- end }}
{{- with $others }}
{{- $_ := set $defaults "other_models" (join "," .) }}
{{- end }}
{{- if .Values.proxy.tlsSecret }}
{{- $_ := merge $defaults (dict "ssl_certfile" "/etc/kvrelay/tls/tls.crt" "ssl_keyfile" "/etc/kvrelay/tls/tls.key") }}
{{- end }}
{{- $secrets := dict "tls" .Values.proxy.tlsSecret "tenants" (include "kvrelay.tenantsSecret" .) }}
{{- $options := list (include "kvrelay.modelOptions" . | fromJson) .Values.proxy.options }}
{{- $context := merge (pick . "Values" "Release" "Chart") (dict "kind" "proxy" "component" "proxy" "port" "http" "values" .Values.proxy "defaults" $defaults "options" $options) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "kvrelay.selector" $context | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvrelay.selector" $context | nindent 8 }}
      annotations: {{- include "kvrelay.annotations" $context | nindent 8 }}
    spec:
      {{- include "kvrelay.pod" $context | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.proxy.drainSeconds 15 }}
      volumes:
        {{- include "kvrelay.volumes" . | nindent 8 }}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - { name: {{ $volume }}, secret: { secretName: {{ quote $secret }}, defaultMode: 0440 } }
        {{- end }}
        {{- end }}
      containers:
        - {{- include "kvrelay.container" $context | nindent 10 }}
            {{- if include "kvrelay.ownResponseStore" . }}
            - name: KVRELAY_RESPONSE_STORE
              value: valkey://{{ $name }}-store:6379
            - name: KVRELAY_RESPONSE_STORE_PASSWORD
              valueFrom: {{ include "kvrelay.secretKeyRef" (list . "STORE_PASSWORD") }}
            {{- end }}
          resources: {{ toJson .Values.proxy.resources }}
          volumeMounts:
            {{- include "kvrelay.mounts" . | nindent 12 }}
            {{- range $volume, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $volume }}, mountPath: /etc/kvrelay/{{ $volume }}, readOnly: true }
            {{- end }}
            {{- end }}
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # /health is red while no node has joined, which a restart would not mend.
          startupProbe:
            httpGet: { path: /metrics, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /metrics, port: http }
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  type: {{ .Values.proxy.service.type }}
  selector: {{- include "kvrelay.selector" $context | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.proxy.service.port }}, targetPort: http }
---
# Nodes dial every address of this name. A proxy is not ready until they have.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-proxies
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvrelay.selector" $context | nindent 4 }}
  ports:
    # Their links bring their own TLS, which a service mesh must not take for HTTP.
    - { name: http, port: 8000, targetPort: http, appProtocol: tcp }
