{{/* A node's pod. "port" is "http", or "health" on a host that only follows its node's first. */}}
{{- define "kvrelay.nodePod" -}}
{{- $defaults := dict "proxy" (printf "http://%s-proxies:8000" (include "kvrelay.name" .)) "drain_timeout" .Values.nodeDrainSeconds }}
{{- if .Values.rdma.resource }}
{{- $_ := set $defaults "require_rdma" .Values.rdma.required }}
{{- else }}
{{- $_ := set $defaults "nixl_devices" "eth0" }}
{{- end }}
{{- if .Values.claims.kv }}
{{- $_ := set $defaults "disk_cache" "/data/kv" }}
{{- end }}
{{- if gt (int .values.hosts) 1 }}
{{- $_ := merge $defaults (dict "nnodes" .values.hosts "node_rank" "$(LWS_WORKER_INDEX)" "master_addr" "$(LWS_LEADER_ADDRESS)") }}
{{- end }}
{{- $limits := deepCopy (.values.resources.limits | default dict) }}
{{- if .values.gpus }}
{{- $_ := set $limits .Values.gpuResource .values.gpus }}
{{- end }}
{{- if .Values.rdma.resource }}
{{- $_ := set $limits .Values.rdma.resource 1 }}
{{- end -}}
metadata:
  labels: {{- include "kvrelay.selector" . | nindent 4 }}
  annotations:
    {{- include "kvrelay.annotations" . | nindent 4 }}
    {{- with .Values.rdma.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- include "kvrelay.pod" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add .Values.nodeDrainSeconds 15 }}
  volumes:
    {{- include "kvrelay.volumes" . | nindent 4 }}
    - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ .Values.sharedMemory }} } }
    {{- with .Values.claims.kv }}
    - { name: kv, persistentVolumeClaim: { claimName: {{ quote . }} } }
    {{- end }}
  containers:
    - {{- include "kvrelay.container" (set . "defaults" $defaults) | nindent 6 }}
        - name: KVRELAY_NODE_ID
          valueFrom: { fieldRef: { fieldPath: metadata.name } }
      resources:
        requests: {{ toJson (.values.resources.requests | default dict) }}
        limits: {{ toJson $limits }}
      volumeMounts:
        {{- include "kvrelay.mounts" . | nindent 8 }}
        - { name: shm, mountPath: /dev/shm }
        {{- if .Values.claims.kv }}
        - { name: kv, mountPath: /data/kv }
        {{- end }}
      startupProbe:
        httpGet: { path: /health, port: {{ .port }} }
        periodSeconds: 2
        failureThreshold: {{ div .Values.nodeStartSeconds 2 }}
      # If no proxy takes a new node, an upgrade stops, and keeps the old ones.
      readinessProbe:
        httpGet: { path: "/health?joined=true", port: {{ .port }} }
        timeoutSeconds: 5
      # Red means that work waits and nothing progresses; a long prompt keeps it green.
      livenessProbe:
        httpGet: { path: /health, port: {{ .port }} }
        timeoutSeconds: 5
        failureThreshold: 6
{{- end }}
