{{- if include "kvrelay.ownResponseStore" . }}
{{- $name := printf "%s-store" (include "kvrelay.name" .) }}
{{- $context := dict "Release" .Release "component" "response-store" }}
{{- $store := .Values.responseStore }}
# A client's next turn may reach any proxy, so they share their stored responses.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name | trunc 52 | trimSuffix "-" }}
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "kvrelay.selector" $context | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvrelay.selector" $context | nindent 8 }}
      annotations:
        # Only a new password replaces the pod, since that loses what it holds.
        checksum/secret: {{ toJson .Values.secret.existing | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.proxy.nodeSelector }}
      tolerations: {{ toJson .Values.proxy.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: {{ quote $store.image }}
          command:
            - sh
            - -ec
            # The password goes in on standard input, as hex escapes, so it may hold any character.
            - |
              password=$(printf %s "$PASSWORD" | od -An -v -tx1 | tr -d '\n' | sed 's/  */\\x/g')
              exec valkey-server - <<END
              requirepass "${password:?}"
              maxmemory {{ $store.maxMemory }}
              maxmemory-policy allkeys-lru
              save ""
              END
          env:
            - name: PASSWORD
              valueFrom: {{ include "kvrelay.secretKeyRef" (list . "STORE_PASSWORD") }}
          ports:
            - { name: valkey, containerPort: 6379 }
          resources: {{ toJson $store.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.selector" $context | nindent 4 }}
spec:
  selector: {{- include "kvrelay.selector" $context | nindent 4 }}
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
{{- end }}
