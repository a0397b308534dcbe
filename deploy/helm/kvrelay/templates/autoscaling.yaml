{{- $podMetrics := dict "prefill" "kvrelay_queued_tokens" "decode" "kvrelay_running" }}
{{- $podTargets := dict "prefill" "4096" "decode" "32" }}
{{- range include "kvrelay.pools" . | fromJsonArray }}
{{- $pool := merge (pick $ "Release") . }}
{{- $kind := .kind }}
{{- $scaling := .values.autoscaling }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "kvrelay.poolName" $pool }}
  labels: {{- include "kvrelay.selector" $pool | nindent 4 }}
spec:
  scaleTargetRef:
    {{- include "kvrelay.workload" $pool | nindent 4 }}
    name: {{ include "kvrelay.poolName" $pool }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    {{- if or $scaling.metric $scaling.target }}
    - type: Pods
      pods:
        metric: { name: {{ $scaling.metric | default (get $podMetrics $kind) | quote }} }
        target:
          type: AverageValue
          averageValue: {{ $scaling.target | default (get $podTargets $kind) | quote }}
    {{- else }}
    # With an average of 1 for each pod, the replicas are the metric's value. That value does not
    # depend on the pods' present roles, so a switch moves neither autoscaler.
    - type: External
      external:
        metric:
          {{- $labels := dict "release" $.Release.Name "role" $kind }}
          {{- if $.Values.otherModels }}
          {{- if not (regexMatch "^[[:alnum:]]([[:alnum:]._-]{0,61}[[:alnum:]])?$" .served) }}
          {{- fail (printf "an autoscaler cannot select the model %q: give it a servedModelName of letters, digits and . _ -" .served) }}
          {{- end }}
          {{- $_ := set $labels "model" .served }}
          name: kvrelay_model_wanted_nodes
          {{- else }}
          name: kvrelay_wanted_nodes
          {{- end }}
          selector:
            matchLabels: {{ toJson $labels }}
        target: { type: AverageValue, averageValue: "1" }
    {{- end }}
  behavior:
    # A node that leaves takes its prefix cache with it.
    scaleDown:
      policies:
        - { type: Pods, value: 1, periodSeconds: 120 }
{{- end }}
{{- end }}
