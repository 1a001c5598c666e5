{{- range $role, $signal := dict "prefill" "msa_num_requests_waiting" "decode" "msa_kv_cache_usage_perc" }}
{{- $own := dict "root" $ "role" $role }}
{{- $values := get $.Values $role }}
{{- $fewest := ternary $values.autoscaling.minReplicas $values.replicas $values.autoscaling.enabled }}
{{- $spread := gt (int $values.hosts) 1 }}
{{- $apiVersion := ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $spread }}
{{- $kind := ternary "LeaderWorkerSet" "Deployment" $spread }}
{{- /* A LeaderWorkerSet makes a Service of its own name, and the role's has that already. */}}
{{- $workload := ternary (dict "root" $ "role" (printf "%s-set" $role)) $own $spread }}
{{- /* A spare GPU may never come, so where another node can carry the load, the old one goes first. */}}
{{- $surge := ternary 0 1 (and (gt (int $values.gpus) 0) (gt (int $fewest) 1)) }}
---
apiVersion: {{ $apiVersion }}
kind: {{ $kind }}
metadata:
  {{- include "msa.metadata" $workload | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  {{- if $spread }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: {{ $surge }}, maxUnavailable: {{ sub 1 $surge }}}
  leaderWorkerTemplate:
    size: {{ $values.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "msa.pod" $own | nindent 6 }}
    workerTemplate:
      {{- include "msa.pod" (dict "root" $ "role" $role "worker" true) | nindent 6 }}
  {{- else }}
  minReadySeconds: {{ $.Values.lifecycle.minReadySeconds }}
  progressDeadlineSeconds: {{ add $.Values.lifecycle.startupSeconds $.Values.lifecycle.minReadySeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ $surge }}, maxUnavailable: {{ sub 1 $surge }}}
  selector:
    matchLabels:
      {{- include "msa.selector" $own | nindent 6 }}
  template:
    {{- include "msa.pod" $own | nindent 4 }}
  {{- end }}
---
{{ include "msa.budget" $own }}
{{- if $values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: {{ $apiVersion }}, kind: {{ $kind }}, name: {{ include "msa.name" $ }}-{{ $workload.role }}}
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
