{{- $name := include "kvrelay.name" . }}
{{- $defaults := dict "drain_timeout" .Values.proxy.drainSeconds }}
{{- $context := dict "Values" .Values "Release" .Release "Chart" .Chart "kind" "proxy" "defaults" $defaults }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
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
        - {{ include "kvrelay.models" . }}
      containers:
        - {{- include "kvrelay.container" $context | nindent 10 }}
            {{- if include "kvrelay.ownResponseStore" . }}
            - name: KVRELAY_RESPONSE_STORE
              value: valkey://{{ $name }}-store:6379
            - name: KVRELAY_RESPONSE_STORE_PASSWORD
              valueFrom: {{ include "kvrelay.clusterSecret" . }}
            {{- end }}
          resources: {{ toJson .Values.proxy.resources }}
          volumeMounts:
            - { name: models, mountPath: /data/models }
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
          lifecycle:
            # Clients keep arriving until the Service has heard that this pod is going.
            preStop:
              exec: { command: [sleep, "5"] }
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
    - { name: http, port: 8000, targetPort: http }
