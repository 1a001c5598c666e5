apiVersion: v1
kind: Service
metadata:
  name: {{ include "msa.name" . }}
  labels:
    {{- include "msa.release" . | nindent 4 }}
  {{- with .Values.gateway.serviceAnnotations }}
  annotations:
    {{- include "msa.strings" . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector:
    {{- include "msa.selector" (dict "root" $ "role" "gateway") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc{{ if not .Values.tls.gatewaySecret }}, appProtocol: kubernetes.io/h2c{{ end }}}
    - {name: http, port: 8000, targetPort: http}
{{- range $own := concat (list (dict "role" "gateway") (dict "role" "memory")) (include "msa.engines" . | fromJsonArray) }}
{{- $_ := set $own "root" $ }}
---
# For the gateways and Prometheus to find the pods by. They make their own judgement of a pod's health.
apiVersion: v1
kind: Service
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "msa.selector" $own | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9090, targetPort: metrics}
{{- end }}
