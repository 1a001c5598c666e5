{{/* Short enough for a StatefulSet's pods' labels. */}}
{{- define "msa.name" -}}
{{ .Release.Name | trunc 36 | trimSuffix "-" }}
{{- end }}

{{- define "msa.release" -}}
app.kubernetes.io/name: msa-server
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* This and the next take a dict of root, role and, for a memory node, shard. With `worker`, it is a pod of further ranks. */}}
{{- define "msa.selector" -}}
{{ include "msa.release" .root }}
app.kubernetes.io/component: {{ .role }}{{ if .worker }}-worker{{ end }}
{{- if hasKey . "shard" }}
msa-server/shard: {{ .shard | quote }}
{{- end }}
{{- end }}

{{- define "msa.metadata" -}}
name: {{ include "msa.name" .root }}-{{ .role }}{{ if hasKey . "shard" }}-{{ .shard }}{{ end }}
labels:
  {{- include "msa.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- range $name, $value := .labels }}
  {{ $name }}: {{ $value | quote }}
  {{- end }}
{{- end }}

{{- define "msa.keySecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "msa.name" .)) }}
{{- end }}

{{- define "msa.nodeSecret" -}}
{{ .Values.tls.nodeSecret | default (printf "%s-node-tls" (include "msa.name" .)) }}
{{- end }}

{{/* Takes values with a size and a storageClass, and a mode. */}}
{{- define "msa.claim" -}}
accessModes: [{{ .mode }}]
{{- with .values.storageClass }}
storageClassName: {{ . | quote }}
{{- end }}
resources:
  requests:
    storage: {{ .values.size }}
{{- end }}

{{/* The processes in each pod of a role. Takes the role's values. */}}
{{- define "msa.podRanks" -}}
{{ div (mul (.tensorParallel | default 1) (.pipelineParallel | default 1)) (.hosts | default 1) }}
{{- end }}
