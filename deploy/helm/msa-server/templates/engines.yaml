{{- range $own := include "msa.engines" . | fromJsonArray }}
{{- $_ := set $own "root" $ }}
{{- $values := include "msa.values" $own | fromYaml }}
{{- $fewest := ternary $values.autoscaling.minReplicas $values.replicas $values.autoscaling.enabled }}
{{- $spread := gt (int $values.hosts) 1 }}
{{- $apiVersion := ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $spread }}
{{- $kind := ternary "LeaderWorkerSet" "Deployment" $spread }}
{{- /* A LeaderWorkerSet makes a Service of its own name, and the role's has that already. */}}
{{- $workload := ternary (dict "root" $ "role" (printf "%s-set" $own.role) "next" $own.next) $own $spread }}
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
      {{- include "msa.serverPod" $own | nindent 6 }}
    workerTemplate:
      {{- include "msa.serverPod" (merge (dict "worker" true) $own) | nindent 6 }}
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
    {{- include "msa.serverPod" $own | nindent 4 }}
  {{- end }}
---
{{ include "msa.budget" $own }}
{{- if $values.autoscaling.enabled }}
---
{{- $target := dict "apiVersion" $apiVersion "kind" $kind "name" (include "msa.objectName" $workload) }}
{{ include "msa.autoscaler" (merge (dict "scaling" $values.autoscaling "target" $target) $own) }}
{{- end }}
{{- end }}
