apiVersion: v1
kind: Service
metadata:
  name: {{ include "msa.name" . }}
  labels:
    {{- include "msa.release" . | nindent 4 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector:
    {{- include "msa.selector" (dict "root" $ "role" "gateway") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
{{- range $role := list "gateway" "memory" "prefill" "decode" }}
{{- $own := dict "root" $ "role" $role }}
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
