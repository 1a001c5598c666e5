{{/* Short enough for a StatefulSet's pods' labels. */}}
{{- define "msa.name" -}}
{{ .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-msa" .Release.Name) .Chart.IsRoot) | trunc 36 | trimSuffix "-" }}
{{- end }}

{{- define "msa.release" -}}
app.kubernetes.io/name: msa-server
app.kubernetes.io/instance: {{ .Values.fullnameOverride | default .Release.Name | quote }}
{{- end }}

{{/*
Most templates take a dict of `root` and `role`. It may also have:
  shard    for a memory node
  worker   for a pod of further ranks
  next     for a node of the next model
*/}}
{{- define "msa.component" -}}
{{ if .next }}next-{{ end }}{{ .role }}
{{- end }}

{{- define "msa.selector" -}}
{{ include "msa.release" .root }}
app.kubernetes.io/component: {{ include "msa.component" . }}{{ if .worker }}-worker{{ end }}
{{- if hasKey . "shard" }}
msa-server/shard: {{ .shard | quote }}
{{- end }}
{{- end }}

{{- define "msa.objectName" -}}
{{ include "msa.name" .root }}-{{ include "msa.component" . }}{{ if hasKey . "shard" }}-{{ .shard }}{{ end }}
{{- end }}

{{/* Also takes `name`, `labels` and `annotations`. */}}
{{- define "msa.metadata" -}}
name: {{ .name | default (include "msa.objectName" .) }}
labels:
  {{- include "msa.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- include "msa.strings" . | nindent 2 }}
  {{- end }}
{{- with .annotations }}
annotations:
  {{- include "msa.strings" . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A value as text. Helm reads every number as a float, and would print a million as 1e+06. */}}
{{- define "msa.text" -}}
{{ ternary (toJson .) (toString .) (kindIs "float64" .) }}
{{- end }}

{{/* A map whose values must be text, as YAML. */}}
{{- define "msa.strings" -}}
{{- $texts := dict }}
{{- range $name, $value := . }}
{{- $_ := set $texts $name (include "msa.text" $value) }}
{{- end }}
{{- toYaml $texts }}
{{- end }}

{{/* A role's own values, on top of `common`, as YAML. */}}
{{- define "msa.values" -}}
{{- $values := .root.Values }}
{{- $own := deepCopy (get $values .role) }}
{{- if .next }}
{{- $own = mergeOverwrite $own (deepCopy (get $values.nextModel .role)) }}
{{- end }}
{{- $merged := mergeOverwrite (deepCopy $values.common) (deepCopy $own) }}
{{- range $name, $shared := $values.common }}
{{- if kindIs "slice" $shared }}
{{- $_ := set $merged $name (concat $shared (get $own $name | default list)) }}
{{- end }}
{{- end }}
{{- toYaml $merged }}
{{- end }}

{{- define "msa.keySecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "msa.name" .)) }}
{{- end }}

{{- define "msa.nodeSecret" -}}
{{ .Values.tls.nodeSecret | default (printf "%s-node-tls" (include "msa.name" .)) }}
{{- end }}

{{- define "msa.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary (include "msa.name" .) "" .Values.serviceAccount.create) }}
{{- end }}

{{- define "msa.modelClaim" -}}
{{ .Values.model.cache.existingClaim | default (ternary "" (printf "%s-models" (include "msa.name" .)) (empty .Values.model.cache.size)) }}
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

{{/* The prefill and decode roles of each model, as a JSON list. */}}
{{- define "msa.engines" -}}
{{- $engines := list (dict "role" "prefill") (dict "role" "decode") }}
{{- if .Values.nextModel.name }}
{{- $engines = concat $engines (list (dict "role" "prefill" "next" true) (dict "role" "decode" "next" true)) }}
{{- end }}
{{- toJson $engines }}
{{- end }}
