{{/* Also takes the role's `scaling` values, and the `target` to scale. */}}
{{- define "msa.autoscaler" -}}
{{- $keda := .root.Values.keda }}
{{- $goal := include "msa.text" .scaling.target }}
{{- /* A pod is slow to start, and takes its cache with it. */}}
{{- $down := dict "stabilizationWindowSeconds" 600 "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" 120)) }}
{{- if $keda.prometheusAddress -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "msa.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson .target }}
  minReplicaCount: {{ .scaling.minReplicas }}
  maxReplicaCount: {{ .scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {{ toJson $down }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $keda.prometheusAddress | quote }}
        query: sum({{ .scaling.metric }}{namespace="{{ .root.Release.Namespace }}",service="{{ include "msa.objectName" . }}",role="{{ .role }}"})
        threshold: {{ ternary (divf (trimSuffix "m" $goal) 1000) $goal (hasSuffix "m" $goal) | quote }}
      {{- with $keda.authentication }}
      authenticationRef: {name: {{ . | quote }}}
      {{- end }}
{{- else -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "msa.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson .target }}
  minReplicas: {{ .scaling.minReplicas }}
  maxReplicas: {{ .scaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        # A node of both roles reports each.
        metric: {name: {{ .scaling.metric }}, selector: {matchLabels: {role: {{ .role }}}}}
        target: {type: AverageValue, averageValue: {{ $goal | quote }}}
  behavior: {scaleDown: {{ toJson $down }}}
{{- end }}
{{- end }}
