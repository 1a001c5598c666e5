{{- $service := include "msa.name" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "gateway" "name" $service "annotations" .annotations) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls: {{ toJson .tls }}
  rules:
    {{- range .hosts | default (list "") }}
    - host: {{ . | quote }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $service }}, port: {name: http}}}}
    {{- end }}
{{- end }}
{{- end }}

{{- range $kind, $route := dict "HTTPRoute" .Values.httpRoute "GRPCRoute" .Values.grpcRoute }}
{{- if $route.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "gateway" "name" $service "annotations" $route.annotations) | nindent 2 }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  hostnames: {{ toJson $route.hostnames }}
  rules:
    {{- if eq $kind "HTTPRoute" }}
    - backendRefs: [{name: {{ $service }}, port: 8000}]
      # Proxies end a request after 15 s or so, and an answer may take longer.
      timeouts: {request: 0s}
    {{- else }}
    - backendRefs: [{name: {{ $service }}, port: 50051}]
    {{- end }}
{{- end }}
{{- end }}
