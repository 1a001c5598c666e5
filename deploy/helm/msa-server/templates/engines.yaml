{{- range $role, $signal := dict "prefill" "msa_num_requests_waiting" "decode" "msa_kv_cache_usage_perc" }}
{{- $own := dict "root" $ "role" $role }}
{{- $values := get $.Values $role }}
{{- $fewest := ternary $values.autoscaling.minReplicas $values.replicas $values.autoscaling.enabled }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  minReadySeconds: {{ $.Values.lifecycle.minReadySeconds }}
  progressDeadlineSeconds: {{ add $.Values.lifecycle.startupSeconds $.Values.lifecycle.minReadySeconds 600 }}
  strategy:
    type: RollingUpdate
    {{- /* A spare GPU may never come, so where another pod can carry the load, the old one goes first. */}}
    {{- if and $values.gpus (gt (int $fewest) 1) }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "msa.selector" $own | nindent 6 }}
  template:
    {{- include "msa.pod" $own | nindent 4 }}
---
{{ include "msa.budget" $own }}
{{- if $values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "msa.name" $ }}-{{ $role }}}
  minReplicas: {{ $values.autoscaling.minReplicas }}
  maxReplicas: {{ $values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ $signal }}}
        target: {type: AverageValue, averageValue: {{ $values.autoscaling.target | quote }}}
  # A pod is slow to start, and takes its cache with it.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
