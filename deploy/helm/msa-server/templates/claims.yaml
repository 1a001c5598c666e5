{{- if eq .Values.catalog.kind "sqlite" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "catalog") | nindent 2 }}
  # It has the only copy of the documents.
  annotations: {helm.sh/resource-policy: keep}
spec:
  {{- include "msa.claim" (dict "values" .Values.catalog "mode" "ReadWriteOnce") | nindent 2 }}
{{- end }}
{{- if .Values.model.cache.size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "models") | nindent 2 }}
spec:
  {{- include "msa.claim" (dict "values" .Values.model.cache "mode" "ReadWriteMany") | nindent 2 }}
{{- end }}
