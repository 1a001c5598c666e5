{{- if .Values.networkPolicy.enabled }}
# The release's pods reach each other's gRPC ports, and Prometheus reaches their metrics. What they call isn't limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "nodes") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "msa.release" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels:
              {{- include "msa.release" . | nindent 14 }}
    - ports: [{port: metrics}]
      from: {{ toJson .Values.networkPolicy.monitoring }}
---
{{- $own := dict "root" $ "role" "gateway" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "msa.selector" $own | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}, {port: http}]
      from: {{ toJson .Values.networkPolicy.clients }}
{{- $ranks := 1 }}
{{- range include "msa.engines" . | fromJsonArray }}
{{- $values := include "msa.values" (set . "root" $) | fromYaml }}
{{- $ranks = max $ranks (mul $values.tensorParallel $values.pipelineParallel) }}
{{- end }}
{{- if or (gt $ranks 1) (eq .Values.transport.kv "nixl") }}
---
# Further ranks, NCCL and NIXL listen on ports of their own choosing. Only the nodes reach those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "transfers") | nindent 2 }}
spec:
  podSelector: &nodes
    matchLabels:
      {{- include "msa.release" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [gateway, backup, migrate, secrets]}
  policyTypes: [Ingress]
  ingress:
    - from: [podSelector: *nodes]
{{- end }}
{{- end }}
