{{- $telemetry := .Values.telemetry }}
{{- $own := dict "root" $ "role" "monitoring" "labels" $telemetry.labels }}
{{- if $telemetry.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "msa.release" . | nindent 6 }}
  endpoints: [{port: metrics, interval: 15s}]
{{- end }}
{{- if $telemetry.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $telemetry.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "msa.metadata" (set $own "labels" (merge (dict "grafana_dashboard" "1") $telemetry.labels)) | nindent 2 }}
data:
  msa-server.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
